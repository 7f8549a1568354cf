-- Opens a message of plain statements, which is one transaction. No output.
-- Invariant: no setting outlasts the message, and stale statistics can't cause a table scan.
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL enable_seqscan = off;
SET LOCAL jit = off;
