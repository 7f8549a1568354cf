-- Input: whether to `write` the steps to their keys' queues, and the steps, one array per field.
-- Output: the clock, and then the lines of `_read`.
-- Invariant: what it reads has been committed.
CREATE OR REPLACE PROCEDURE {prefix}_call(
    write boolean, names bytea[], ids bytea[], owners bytea[], ops bigint[], modes bigint[],
    ttls bigint[], leases bigint[], places bigint[], soonests bigint[], depths bigint[],
    INOUT reply text
) LANGUAGE plpgsql AS $$
DECLARE
    clock bigint := {now};
    durable boolean := ops && '{1,2,4,5}';
    setting text;
BEGIN
    IF NOT write THEN
        reply := concat_ws(E'\n', clock, {prefix}_read(names, ids, ops, depths));
        RETURN;
    END IF;
{isolate}
    clock := {prefix}_queues(names, ids, owners, ops, modes, ttls, leases, places, soonests);
{commit}
    reply := concat_ws(E'\n', clock, {prefix}_read(names, ids, ops, depths));
END $$;

INSERT INTO {prefix}_format VALUES ({format}) ON CONFLICT DO NOTHING;
COMMIT;
