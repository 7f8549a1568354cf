-- Input: the transaction's {id}, and its ttl in {seconds}. No output.
-- Invariant: the server ends the transaction if its client stops. Otherwise as `begin_row.sql`.
SET @dlock_named = GET_LOCK('dlock {id}', 0), @dlock_autocommit = @@autocommit,
    @dlock_idle = @@wait_timeout, autocommit = 0, wait_timeout = {seconds};
START TRANSACTION;
SAVEPOINT dlock
