-- Fails if a deadlock or the body has ended the transaction. No input or output.
-- Invariant: if an error cuts the commit short, a client that stops keeps its rows for a second.
RELEASE SAVEPOINT dlock;
SET wait_timeout = 1;
