-- Notes the time for `commit_row.sql`, unless the body has ended the transaction. No input.
-- Invariant: the setting ends with the transaction.
SELECT set_config('dlock.clock', {now}::text, true)::bigint
WHERE current_setting('dlock.clock', true) <> ''
