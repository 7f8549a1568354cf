-- Output: `t` if this session was started by this client, `f` if by a pooler, where a LISTEN would
-- be left on a connection that others use. A pooler applies start-up parameters with SET.
-- Invariant: changes nothing.
SELECT bool_and(source = 'client') FROM pg_settings
WHERE name IN ('application_name', 'DateStyle', 'TimeZone')
