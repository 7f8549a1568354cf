-- dlock's fences for PostgreSQL: per `namespace/key`, the highest token that has written.
-- Safe to run more than once. Writers need SELECT, INSERT and UPDATE on the table.
-- IF NOT EXISTS is not safe in a race.
DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(431198286699);
    CREATE TABLE IF NOT EXISTS {prefix}_fences (
        name bytea PRIMARY KEY,
        format bigint NOT NULL,
        token bigint NOT NULL
    );
END $$;
