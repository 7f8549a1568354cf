-- Input: {token rows}, each a name, its token and the transaction's {id}, in order. No output.
-- Fails, by overflowing, if a newer token has locked a row.
-- Invariant: the session holds a named lock for `overdue.sql` before it locks anything else. With
-- autocommit off, a body that ignores a deadlock commits nothing. `restore.sql` undoes both.
SET @dlock_named = GET_LOCK('dlock {id}', 0), @dlock_autocommit = @@autocommit,
    @dlock_idle = @@wait_timeout, @dlock_wait = @@innodb_lock_wait_timeout,
    autocommit = 0, innodb_lock_wait_timeout = 1;
START TRANSACTION;
INSERT INTO {rows} (name, token, holder) VALUES {token rows}
ON DUPLICATE KEY UPDATE holder = VALUES(holder),
    token = VALUES(token) + IF(token <= VALUES(token), 0, 9223372036854775807);
SET innodb_lock_wait_timeout = @dlock_wait, @dlock_clock = {now};
SAVEPOINT dlock
