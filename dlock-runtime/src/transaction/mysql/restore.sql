-- Input: the {id} of a transaction that has ended. No output. Leaves the session as it was before.
SET autocommit = @dlock_autocommit, wait_timeout = @dlock_idle,
    @dlock_named = RELEASE_LOCK('dlock {id}');
