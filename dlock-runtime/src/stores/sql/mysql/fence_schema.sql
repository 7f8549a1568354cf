-- dlock's fences for MySQL and MariaDB: per `namespace/key`, the highest token that has written.
-- Safe to run more than once. Writers need SELECT, INSERT and UPDATE on the table.
CREATE TABLE IF NOT EXISTS {prefix}_fences (
    name VARBINARY(1089) NOT NULL PRIMARY KEY,
    format BIGINT NOT NULL,
    token BIGINT NOT NULL
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;
