-- Input: a {session}, and the {id} of its transaction. Ends the session if that is still open.
-- Invariant: a session that has gone on to another transaction is left alone.
SELECT pg_terminate_backend(pid)::int FROM pg_stat_activity
WHERE pid = {session} AND split_part(application_name, ' ', 2) = '{id}'
