-- As `raise.sql`. Invariant: the read is a locking one, since a snapshot could hide a newer token.
INSERT INTO {prefix}_fences (name, format, token) VALUES {values}
ON DUPLICATE KEY UPDATE token = IF(format = VALUES(format), GREATEST(token, VALUES(token)), token);
SELECT format, token FROM {prefix}_fences FORCE INDEX (PRIMARY) WHERE name IN ({names})
ORDER BY name FOR UPDATE
