-- Rolls back. Output: how many microseconds a statement waits before it can lose a deadlock.
-- Invariant: the session is left outside any transaction.
ROLLBACK;
SELECT (date_part('epoch', current_setting('deadlock_timeout')::interval) * 1000000)::bigint;
