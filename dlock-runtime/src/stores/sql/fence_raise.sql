-- PostgreSQL and SQLite. Input: {values}, each a name, a format and a token, in order; their {names}.
-- Output: the format and token of each fence afterwards, in order.
-- Invariant: the fences stay locked until the transaction ends, and none is lowered.
INSERT INTO {prefix}_fences AS f (name, format, token) VALUES {values}
ON CONFLICT (name) DO UPDATE SET token = excluded.token
WHERE f.format = excluded.format AND f.token < excluded.token;
SELECT format, token FROM {prefix}_fences WHERE name IN ({names}) ORDER BY name
