//! One transaction on one connection, from its start to its commit or rollback.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use super::{Database, pool::Session, reaper::Abandoned, scripts::Rejection};
use crate::{LockError, Loss, driver::PASS_BITS, lease::hold::Hold, store::Moment};

/// How much longer than its `ttl` an optimistic attempt pins a key's row, so that those that follow
/// need not.
const PIN_AHEAD: Duration = Duration::from_secs(5);
/// The most of a lease that a commit sets aside. A waiter starts on a lease of 3 s.
const RESERVE: Duration = Duration::from_secs(1);
/// A commit gets `ttl` to answer, within these bounds.
const COMMIT: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];

/// Names a transaction to the reaper. It has at most 18 digits, and is never 0.
pub(super) fn new_id() -> i64 {
    let random = getrandom::u64().unwrap_or_else(|_| fastrand::u64(..));
    (random >> 5).cast_signed() | 1
}

/// Unless it is known to have ended, dropping this closes the connection. No pool ever gets back a
/// transaction, a setting or half a reply.
pub(super) struct Open {
    database: Arc<Database>,
    hold: triomphe::Arc<Hold>,
    ttl: Duration,
    id: i64,
    names: Vec<String>,
    /// `None` only while this is dropped.
    session: Option<Session>,
    state: State,
    /// Under no claims, the ticket that each key had at the start.
    seen: Option<Vec<i64>>,
    /// The database noted its time between these two moments.
    clock: [Moment; 2],
    committing: Option<Committing>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Clean,
    /// A statement outside any transaction has had no answer.
    Asking,
    Begun,
}

/// Keeps a hold's keys from being freed or handed on while a commit under them may still land.
pub(super) struct Committing(triomphe::Arc<Hold>);

impl Drop for Committing {
    fn drop(&mut self) {
        self.0.unpin();
    }
}

/// Why a commit is not known to have happened.
pub(super) enum Failure {
    Lost(LockError),
    Rejected(Rejection, sqlx::Error),
    Unanswered(sqlx::Error),
}

/// What is behind a body's error.
pub(super) enum Blame {
    Body,
    Rival,
    /// The body ended the transaction, so some of its work may stand.
    Ended,
}

impl Open {
    pub(super) fn new(
        database: &Arc<Database>,
        hold: &triomphe::Arc<Hold>,
        ttl: Duration,
        session: Session,
    ) -> Self {
        Self {
            database: Arc::clone(database),
            hold: hold.clone(),
            ttl,
            id: new_id(),
            names: hold.parts.iter().map(|part| database.name(&part.key)).collect(),
            session: Some(session),
            state: State::Clean,
            seen: None,
            clock: [Moment::now(); 2],
            committing: None,
        }
    }

    pub(super) fn session(&mut self) -> &mut Session {
        self.session.as_mut().expect("only `drop` takes the session")
    }

    /// When the transaction began, if no claim stands behind it.
    pub(super) fn unclaimed_since(&self) -> Option<Moment> {
        self.seen.as_ref().map(|_| self.clock[0])
    }

    /// Begins under the hold's claims.
    pub(super) async fn begin_row(&mut self) -> sqlx::Result<()> {
        let (parts, id) = (&self.hold.parts, self.id);
        let sql = self.database.scripts.begin_row.with_keys(
            &self.names,
            |at| parts[at].token(),
            format!("'{id}'"),
            &[("{id}", &id), ("{ticket}", &(parts[0].token() >> PASS_BITS))],
        );
        self.begin(sql).await
    }

    /// Begins under no claims and sets the hold's tokens. Returns `false` if a key has a claim.
    pub(super) async fn begin_optimistic(&mut self) -> sqlx::Result<bool> {
        let mut tickets = self.tickets(String::new(), self.ttl).await?;
        let count = self.names.len();
        let known = |tickets: &[i64]| tickets.len() == count && tickets.iter().all(|it| *it > 0);
        if !known(&tickets) && !tickets.contains(&-1) {
            let pin = self.database.pin(&self.names, self.ttl + PIN_AHEAD);
            tickets = self.tickets(pin, self.ttl).await?;
        }
        if !known(&tickets) {
            return Ok(false);
        }
        for (part, ticket) in self.hold.parts.iter().zip(&tickets) {
            part.token.store((ticket.cast_unsigned() + 1) << PASS_BITS, SeqCst);
        }
        self.seen = Some(tickets);
        let sql = self.database.scripts.begin_optimistic.with(&[
            ("{id}", &self.id),
            ("{milliseconds}", &self.ttl.as_micros().div_ceil(1000)),
            ("{seconds}", &self.ttl.as_micros().div_ceil(1_000_000)),
        ]);
        self.begin(sql).await.map(|()| true)
    }

    /// Commits, in one message that first checks the lock. If the call is to `free` its keys
    /// straight afterwards, the commit does that too where it can.
    pub(super) async fn commit(&mut self, free: bool) -> Result<(), Failure> {
        if let Some(rejection) = self.miscount() {
            return Err(Failure::Rejected(rejection, sqlx::Error::BeginFailed));
        }
        // With a handle besides this and the guard's, something may still run under the lease.
        let free = free && triomphe::Arc::count(&self.hold) == 2;
        if !self.hold.pin() {
            return Err(Failure::Lost(self.hold.error(&Loss::Released.into())));
        }
        let committing = Committing(self.hold.clone());
        self.note_time().await.map_err(|error| {
            Failure::Rejected(Rejection::of(&error).unwrap_or(Rejection::Other), error)
        })?;
        let claimed = free && self.seen.is_none() && self.hold.sources.is_empty();
        let driver = Arc::clone(self.hold.backend.driver());
        let sealed = self.hold.tenure.clone().filter(|tenure| claimed && driver.seal(tenure));
        let sql = self.commit_script(sealed.is_some());
        self.hold.check().map_err(Failure::Lost)?;

        self.committing = Some(committing);
        let limit = self.ttl.clamp(COMMIT[0], COMMIT[1]).max(self.database.step());
        let result = match self.session().run_within(limit, sql).await {
            Ok(verdict) if verdict.len() != 1 => {
                return Err(Failure::Unanswered(sqlx::Error::RowNotFound));
            }
            Ok(freed) => {
                self.ended();
                sealed.filter(|_| freed == [1]).inspect(|tenure| driver.removed(tenure));
                Ok(())
            }
            Err(error) => match Rejection::of(&error) {
                Some(rejection) => Err(Failure::Rejected(rejection, error)),
                None => return Err(Failure::Unanswered(error)),
            },
        };
        self.committing = None;
        result
    }

    /// Rolls back. Gives how long a statement must wait before it can lose a deadlock.
    pub(super) async fn roll_back(&mut self) -> sqlx::Result<Duration> {
        let sql = self.database.scripts.rollback.with(&[("{id}", &self.id)]);
        let micros = self.run(sql).await?.pop().unwrap_or_default();
        self.ended();
        Ok(Duration::from_micros(micros.unsigned_abs()))
    }

    /// Rolls back after the body's error, and says what that error means. A rival may have caused
    /// it by having the key meanwhile, or by winning a deadlock and being about to commit.
    pub(super) async fn roll_back_and_blame(&mut self, ran: Duration) -> sqlx::Result<Blame> {
        let intact = self.database.scripts.intact.with(&[]);
        let rejection = match self.miscount() {
            Some(Rejection::Ended) => return Ok(Blame::Ended),
            Some(_) => return Ok(Blame::Body),
            None => match self.run(intact).await {
                Ok(_) => None,
                Err(error) => Some(Rejection::of(&error).ok_or(error)?),
            },
        };
        if rejection == Some(Rejection::Ended) {
            return Ok(Blame::Ended);
        }
        let deadlock_takes = self.roll_back().await?;
        let rival = match self.seen.take() {
            _ if rejection.is_some() && ran >= deadlock_takes => true,
            Some(seen) if self.state == State::Clean => {
                self.tickets(String::new(), Duration::ZERO).await? != seen
            }
            _ => false,
        };
        Ok(if rival { Blame::Rival } else { Blame::Body })
    }

    /// What sqlx has done to the transaction, if it has rolled back a level of dlock's.
    fn miscount(&mut self) -> Option<Rejection> {
        match self.session().depth() {
            (0, _) => Some(Rejection::Ended),
            (depth, begun) => (depth < begun).then_some(Rejection::Failed),
        }
    }

    /// A stale or vague reading of the database's clock would waste the lease, or overstate it.
    async fn note_time(&mut self) -> sqlx::Result<()> {
        if self.seen.is_none() && Moment::now().since(self.clock[0]) > self.ttl / 8 {
            let (sent, sql) = (Moment::now(), self.database.scripts.clock.with(&[]));
            self.run(sql).await?;
            self.clock = [sent, Moment::now()];
        }
        Ok(())
    }

    fn commit_script(&self, free: bool) -> String {
        let (scripts, parts) = (&self.database.scripts, &self.hold.parts);
        match &self.seen {
            Some(seen) => scripts.commit_optimistic.with_keys(
                &self.names,
                |at| seen[at].cast_unsigned(),
                0,
                &[("{id}", &self.id)],
            ),
            None => scripts.commit_row.with_keys(
                &self.names,
                |at| parts[at].token() >> PASS_BITS,
                0,
                &[
                    ("{id}", &self.id),
                    ("{free}", &free),
                    ("{reserve}", &(self.ttl / 3).min(RESERVE).as_micros()),
                    ("{lease}", &self.hold.lease_end().since(self.clock[1]).as_micros()),
                ],
            ),
        }
    }

    async fn begin(&mut self, sql: String) -> sqlx::Result<()> {
        self.state = State::Begun;
        let sent = Moment::now();
        let (counted, wanted) = self.session().depth();
        if self.database.given.is_none() && counted == wanted {
            let sql = [&sql, ";", self.database.scripts.spare].concat();
            self.run(sql).await?;
        } else {
            let limit = self.database.step();
            self.session().begin(limit, sql).await?;
        }
        self.clock = [sent, Moment::now()];
        Ok(())
    }

    /// Runs `first`, then reads the keys' tickets. See `tickets.sql`.
    async fn tickets(&mut self, first: String, ttl: Duration) -> sqlx::Result<Vec<i64>> {
        let (script, names) = (&self.database.scripts.tickets, self.names.join(","));
        let sql = first + &script.with(&[("{ttl}", &ttl.as_micros()), ("{names}", &names)]);
        self.state = State::Asking;
        let tickets = self.run(sql).await?;
        self.state = State::Clean;
        Ok(tickets)
    }

    async fn run(&mut self, sql: String) -> sqlx::Result<Vec<i64>> {
        let limit = self.database.step();
        self.session().run_within(limit, sql).await
    }

    fn ended(&mut self) {
        let (counted, wanted) = self.session().depth();
        if counted == wanted {
            self.state = State::Clean;
        }
        // Nobody else borrows from dlock's own pool. Left with its count, a connection saves the
        // next transaction the round trips that sqlx would take to count down and up again.
        if self.database.given.is_some() {
            self.session().end();
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        // sqlx spawns a task when a connection is dropped.
        let runtime = self.hold.backend.runtime();
        let _context = runtime.enter();
        let session = self.session.take();
        if self.state != State::Clean {
            session.into_iter().for_each(Session::close);
        }
        if self.state == State::Begun {
            let mut until = Moment::now() + self.ttl;
            if self.committing.is_some() && self.seen.is_none() {
                until = until.max(self.hold.lease_end());
            }
            let _committing = self.committing.take();
            self.database.reaper.abandon(Abandoned { id: self.id, until, _committing });
        }
    }
}
