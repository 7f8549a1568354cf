-- Input: the {id} of a transaction. Ends its session, or fails if it has ended.
-- Invariant: the session is looked up in this message, since a pool may have lent it out again.
SET @dlock_session = COALESCE(IS_USED_LOCK('dlock {id}'), 0);
KILL @dlock_session
