-- Rolls back. Output: how many microseconds a statement waits before it can lose a deadlock.
ROLLBACK;
SELECT (date_part('epoch', current_setting('deadlock_timeout')::interval) * 1000000)::bigint;
