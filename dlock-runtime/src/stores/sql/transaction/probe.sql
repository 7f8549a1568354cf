-- Input: {names}, of one key. Output: 1 if it has a row here, else 0.
-- Invariant: fails unless this user may write as transactions do, and changes nothing.
INSERT INTO {keys} SELECT * FROM {keys} WHERE 1 = 0;
UPDATE {keys} SET ticket = ticket WHERE name = {names} AND 1 = 0;
INSERT INTO {rows} SELECT * FROM {rows} WHERE 1 = 0;
UPDATE {rows} SET token = token WHERE name = {names} AND 1 = 0;
SELECT COUNT(*) FROM {keys} WHERE name = {names};
