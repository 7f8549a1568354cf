-- Input: the {id} of a transaction that has ended. No output. Leaves the session as it was before.
-- Invariant: it undoes all that the scripts that begin and commit have set.
SET autocommit = @dlock_autocommit, wait_timeout = @dlock_idle,
    @dlock_named = RELEASE_LOCK('dlock {id}');
