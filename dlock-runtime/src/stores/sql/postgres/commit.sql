    -- Commits before the reply, so a client that stops reading holds no row lock. A `durable`
    -- commit, one that grants or extends, waits for the disk whatever the server's default.
    IF durable IS NOT TRUE THEN
        setting := set_config('synchronous_commit', 'off', true);
    ELSIF current_setting('synchronous_commit') IN ('off', 'local') THEN
        setting := set_config('synchronous_commit', 'on', true);
    END IF;
    COMMIT;
