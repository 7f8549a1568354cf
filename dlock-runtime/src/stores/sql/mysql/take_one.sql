-- Input: the name that is {taken}, and its claim's {id}, {mode}, {owner} and {ttl}.
-- Output: the insert id is the ticket, or 0 if the key was not free.
-- Invariant: a new row reads the clock as it is inserted. Assignments see the ones before them, so
-- `expires` comes last.
INSERT INTO {keys} (name, ticket, expires, id, mode, owner)
VALUES ({taken}, LAST_INSERT_ID(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', SYSDATE(6))),
    ticket + {ttl}, {id}, {mode}, {owner})
ON DUPLICATE KEY UPDATE
    ticket = GREATEST(ticket, LAST_INSERT_ID(
        IF(queued = 0 AND expires <= VALUES(ticket), GREATEST(ticket + 1, VALUES(ticket)), 0))),
    id = IF(queued = 0 AND expires <= VALUES(ticket), VALUES(id), id),
    mode = IF(queued = 0 AND expires <= VALUES(ticket), VALUES(mode), mode),
    owner = IF(queued = 0 AND expires <= VALUES(ticket), VALUES(owner), owner),
    expires = IF(queued = 0 AND expires <= VALUES(ticket), VALUES(expires), expires)
