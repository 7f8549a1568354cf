-- Ends the transaction that a session with autocommit off has just begun. No input or output.
-- Invariant: nothing is chained or released, whatever `completion_type` is.
COMMIT AND NO CHAIN NO RELEASE;
