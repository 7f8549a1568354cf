//! Ends the transactions that nobody will finish, so that the rows they locked come free.
//!
//! Those are the `row` transactions of any process whose claim is gone, and whichever this process
//! gave up without hearing that they ended. No safety rests on the first kind: their commits would
//! be refused. An optimistic transaction has no claim, and is ended by a time-out on the server.

use std::{mem, sync::Weak, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use super::{
    Database,
    open::Committing,
    pool::{STEP, Session},
};
use crate::{
    backends::sql::fault::Fault,
    report::log,
    store::{Moment, StoreError},
};

/// With the time that a round takes, this stays within the second that is promised after `ttl`.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(500);
/// The pause before looking whether a session that was told to end has.
const AFTER_KILL: Duration = Duration::from_millis(20);
/// How long a session may stay after a commit. dlock's own commit ends its message at once, so one
/// that stays has a body that committed by itself.
const AFTER_COMMIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Reaper {
    abandoned: Mutex<Vec<Abandoned>>,
    alarm: Notify,
}

/// A transaction whose connection this process has closed.
pub(super) struct Abandoned {
    pub(super) id: i64,
    /// When it can no longer commit, and the server or another process sees to it.
    pub(super) until: Moment,
    pub(super) _committing: Option<Committing>,
}

impl Reaper {
    pub(super) fn abandon(&self, transaction: Abandoned) {
        self.abandoned.lock().push(transaction);
        self.alarm.notify_one();
    }
}

/// Runs on dlock's thread for as long as the backend is open.
pub(super) async fn run(database: Weak<Database>) {
    let (mut session, mut failing, mut committed) = (None, false, HashMap::default());
    while let Some(database) = database.upgrade() {
        let Reaper { abandoned, alarm } = &database.reaper;
        let mut asked: Vec<_> = abandoned.lock().iter().map(|it| it.id).collect();
        asked.sort_unstable();
        let killed = round(&database, &mut session, &asked, &mut committed).await;
        let killed = killed.map_err(StoreError::from);
        if let Err(error) = &killed {
            session.take().into_iter().for_each(Session::close);
            if !failing {
                let error = error.clone();
                log!(warn, "can't end transactions that lost their lock: {error}");
            }
        }
        failing = killed.is_err();

        let ended = |id| {
            asked.binary_search(&id).is_ok() && killed.as_ref().is_ok_and(|it| !it.contains(&id))
        };
        let now = Moment::now();
        let settled: Vec<_> =
            abandoned.lock().extract_if(.., |it| ended(it.id) || now >= it.until).collect();
        drop(settled);
        let waiting = !failing && !abandoned.lock().is_empty();
        _ = timeout(if waiting { AFTER_KILL } else { BETWEEN_ROUNDS }, alarm.notified()).await;
    }
}

/// Gives the ids of the transactions that it found open, and told to end. `committed` has when
/// each was first seen to have committed.
async fn round(
    database: &Database,
    session: &mut Option<Session>,
    abandoned: &[i64],
    committed: &mut HashMap<i64, Moment>,
) -> Result<Vec<i64>, Fault> {
    let session = match session {
        Some(session) => session,
        // Users may end their own sessions, so this logs in as the bodies do.
        None => session.insert(match &database.given {
            Some(pool) => pool.twin().acquire(STEP).await?,
            None => database.new_pool(1).await?.acquire(STEP).await?,
        }),
    };
    let ids = abandoned.iter().fold("0".to_owned(), |ids, id| ids + "," + &id.to_string());
    let overdue = database.scripts.overdue.with(&[("{ids}", &ids)]);
    let overdue = session.run(overdue).await?;
    let (mut found, earlier, now) = (Vec::new(), mem::take(committed), Moment::now());
    for &[other, id, done] in overdue.as_chunks::<3>().0.iter().filter(|[other, ..]| *other != 0) {
        if done != 0 {
            let since = earlier.get(&id).map_or(now, |since| *since);
            committed.insert(id, since);
            if now < since + AFTER_COMMIT {
                continue;
            }
        }
        let kill = database.scripts.kill.with(&[("{session}", &other), ("{id}", &id)]);
        match session.run(kill).await {
            Ok(_) if abandoned.contains(&id) => {}
            Ok(_) => {
                log!(warn, session = other, "ended a transaction that lost its lock");
            }
            // It has just ended by itself, or it is another user's.
            Err(sqlx::Error::Database(error)) => {
                log!(debug, session = other, "can't end a transaction: {error}");
            }
            Err(error) => return Err(error.into()),
        }
        found.push(id);
    }
    Ok(found)
}
