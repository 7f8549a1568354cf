-- No input. Output: `severity|subject|message` per finding.
-- Invariant: changes nothing.
SELECT CONCAT('ok|version|', VERSION());
SELECT IF(@@innodb_flush_log_at_trx_commit IN (1, 3), 'ok|durability|commits wait for the disk',
    'problem|durability|a crash can lose a held lock; set innodb_flush_log_at_trx_commit = 1');
SELECT 'problem|binary log|a crash can roll back a held lock; set sync_binlog = 1' FROM DUAL
WHERE @@log_bin AND @@sync_binlog <> 1 AND VERSION() NOT LIKE '%MariaDB%';
SELECT IF(@@read_only IN ('0', 'OFF'), 'ok|replication|this server takes writes',
    'problem|replication|this server is read-only; point the URL at the primary');
SELECT IF(@@max_allowed_packet >= 4194304, 'ok|packets|large enough for a full batch',
    'warning|packets|a batch of long keys may not fit; raise max_allowed_packet to 4M')
