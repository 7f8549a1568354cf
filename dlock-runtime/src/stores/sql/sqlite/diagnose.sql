-- No input. Output: `severity|subject|message` per finding.
-- Invariant: changes nothing.
SELECT 'ok|version|SQLite ' || sqlite_version();
SELECT iif(journal_mode = 'wal', 'ok|journal|write-ahead log',
    'warning|journal|the file can''t use a write-ahead log; move it to a local disk')
FROM pragma_journal_mode;
