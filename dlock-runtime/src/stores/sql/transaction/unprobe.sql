-- Input: {names}, of one key that no lock can have. No output. Deletes its row.
-- Invariant: no claim can be in that row.
DELETE FROM {keys} WHERE name = {names};
