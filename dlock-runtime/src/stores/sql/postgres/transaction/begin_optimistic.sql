-- Input: the transaction's {id}, and its ttl in {milliseconds}. No output.
-- Invariant: the server ends the transaction if its client stops, and every setting ends with it.
BEGIN;
SET LOCAL application_name = 'dlock {id} {milliseconds}ms';
SET LOCAL idle_in_transaction_session_timeout = {milliseconds};
SET LOCAL dlock.clock = 0
