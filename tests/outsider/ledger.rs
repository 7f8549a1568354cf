//! A store that keeps all claims in one list. Its "server" is a value that the clients share.

use std::{sync::Arc, time::Duration};

use dlock_runtime::store::*;
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct Ledger(pub Arc<Mutex<Server>>);

#[derive(Default)]
pub struct Server {
    /// In ticket order, each with its key and expiry.
    claims: Vec<(Key, Record, Moment)>,
    last_ticket: Ticket,
    clients: Vec<Events>,
    /// What each client was told of where to connect.
    pub greetings: Vec<String>,
    /// A planted bug.
    pub ignores_tickets: bool,
}

impl Server {
    fn queue(&self, key: &Key) -> Vec<Record> {
        let live =
            self.claims.iter().filter(|(its, _, expiry)| its == key && *expiry > Moment::now());
        live.map(|(_, record, _)| record.clone()).collect()
    }

    fn front(&self, key: &Key) -> Front {
        let queue: Vec<_> = self.queue(key).into_iter().map(|record| record.claim).collect();
        grant::holding(&queue).into()
    }

    fn apply(&mut self, request: &Request) -> Answer {
        let (now, ahead) = (Moment::now(), self.front(&request.key));
        let known = self.claims.iter().position(|(_, record, _)| record.claim.id == request.id);
        let at = match (known, &request.action, ahead.first()) {
            (Some(at), ..) => at,
            (None, Action::Append { waiting: None }, Some(first)) => {
                return Answer::Refused(first.owner.clone());
            }
            (None, Action::Append { .. }, _) => {
                self.last_ticket += 1;
                let mut claim = Claim::new(request.id, self.last_ticket, request.mode);
                claim.owner = Some(request.owner.clone());
                self.claims.push((request.key.clone(), Record::new(claim, Duration::ZERO), now));
                self.claims.len() - 1
            }
            _ => return Answer::Gone,
        };
        let (_, record, expiry) = &mut self.claims[at];
        match request.action {
            _ if record.kept => return Answer::Gone,
            Action::Remove { keep } => {
                (record.kept, *expiry) =
                    (true, now + keep.filter(|_| !record.revoked).unwrap_or_default());
                return Answer::Gone;
            }
            Action::Wait { ticket, .. } | Action::Renew { ticket }
                if ticket != record.claim.ticket && !self.ignores_tickets =>
            {
                return Answer::Gone;
            }
            _ if record.revoked => return Answer::Revoked,
            // Waiters get a holder's lease, which the contract allows.
            Action::Append { .. } | Action::Wait { .. } | Action::Renew { .. } => {
                *expiry = now + request.ttl
            }
            _ => return Answer::Failed(StoreError::permanent("this store can't do that")),
        }
        let is_renewal = matches!(request.action, Action::Renew { .. });
        let (ticket, front) = (
            record.claim.ticket,
            (!is_renewal && !ahead.is_empty()).then(|| self.front(&request.key)),
        );
        Answer::Live(Live::new(ticket, request.ttl, front))
    }
}

#[async_trait]
impl Connect for Ledger {
    async fn connect(&self, setup: Setup) -> Result<Arc<dyn Store>, StoreError> {
        let endpoint = &setup.endpoint;
        let (hosts, options, login) =
            (endpoint.hosts(99)?, endpoint.options()?, endpoint.login().await?);
        let (path, tls) = (endpoint.path()?, endpoint.tls.as_ref().map(Tls::read).transpose()?);
        let Login { user, password, .. } = login;
        let mut server = self.0.lock();
        server
            .greetings
            .push(format!("{user:?} {password:?} {hosts:?} {path} {options:?} {}", tls.is_some()));
        server.clients.push(setup.events);
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Store for Ledger {
    fn profile(&self) -> Profile {
        Profile::default()
    }

    fn link(&self) -> Box<dyn Link> {
        Box::new(self.clone())
    }

    async fn inspect(&self, key: &Key) -> Result<Vec<Record>, StoreError> {
        Ok(self.0.lock().queue(key))
    }

    async fn scan(&self, prefix: &str, _: Option<&str>, _: usize) -> Result<Scan, StoreError> {
        let (server, mut scan) = (self.0.lock(), Scan::default());
        for (key, ..) in server.claims.iter().filter(|(key, ..)| key.starts_with(prefix)) {
            if scan.queues.iter().all(|(listed, _)| listed != key) {
                scan.queues.push((key.clone(), server.queue(key)));
            }
        }
        Ok(scan)
    }

    async fn revoke(&self, _: &Key, ticket: Ticket) -> Result<bool, StoreError> {
        let claims = &mut self.0.lock().claims;
        let found = claims.iter_mut().find(|(_, record, _)| record.claim.ticket == ticket);
        let is_found = found.map(|(_, record, _)| record.revoked = true).is_some();
        claims.retain(|(_, record, _)| !(record.kept && record.revoked));
        Ok(is_found)
    }

    async fn health(&self) -> Result<(), StoreError> {
        Ok(())
    }
}

#[async_trait]
impl Link for Ledger {
    async fn apply(&mut self, batch: &[Request]) -> Result<Vec<Answer>, StoreError> {
        let is_removal = |request: &&Request| matches!(request.action, Action::Remove { .. });
        let mut server = self.0.lock();
        batch.iter().filter(is_removal).for_each(|removal| drop(server.apply(removal)));
        server.claims.retain(|(.., expiry)| *expiry > Moment::now());
        let answers = batch.iter().map(|request| server.apply(request)).collect();
        let mut freed: Vec<_> = batch.iter().filter(is_removal).map(|it| &it.key).collect();
        freed.dedup();
        let fronts: Vec<_> = freed.into_iter().map(|key| server.front(key)).collect();
        let clients = server.clients.clone();
        drop(server);
        fronts.iter().for_each(|front| clients.iter().for_each(|client| client.front(front)));
        Ok(answers)
    }
}
