-- Input: {limit}. Output: the names of up to that many rows of the `row` strategy whose key's row
-- has gone.
-- Invariant: locks nothing, so `sweep.sql` checks each again.
SELECT {hex name} FROM {rows} r
WHERE NOT EXISTS (SELECT 1 FROM {keys} k WHERE k.name = r.name) LIMIT {limit}
