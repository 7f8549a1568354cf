-- Fails unless the user has every right on the table of the `row` strategy. No output.
-- Invariant: touches no row.
INSERT INTO {rows} SELECT * FROM {rows} WHERE 1 = 0;
UPDATE {rows} SET token = token WHERE 1 = 0;
DELETE FROM {rows} WHERE 1 = 0;
