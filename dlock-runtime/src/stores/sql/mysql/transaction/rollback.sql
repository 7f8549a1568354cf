-- Rolls back. No output, since a statement can lose a deadlock at once.
-- Invariant: nothing is chained or released, whatever `completion_type` is.
ROLLBACK AND NO CHAIN NO RELEASE;
