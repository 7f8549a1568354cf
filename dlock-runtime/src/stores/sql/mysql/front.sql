-- Input: a key's name, the number of its step, and a depth.
-- Output: `n id ticket mode expires state owner` for that many claims from the start of its queue.
-- Invariant: one statement, so the queue has no gaps. It takes no lock.
(SELECT CONCAT_WS(' ', {n}, HEX(id), ticket, mode, expires, state, HEX(owner))
FROM {claims} FORCE INDEX (queue) WHERE name = {name} ORDER BY ticket LIMIT {depth})
