//! Passwords that change while a program runs.

use std::{
    any::TypeId,
    error::Error,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Handle},
    time::timeout,
};

use super::{Moment, StoreError};
use crate::background;

/// How long a renewal waits for the callback, if there is an earlier answer to use instead.
const SLOW: Duration = Duration::from_millis(500);
/// How long the callback gets before it is called anew.
const HUNG: Duration = Duration::from_secs(30);

/// A user and password. `Debug` hides the password.
#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    /// The user, or `None` for the one in the URL.
    pub user: Option<String>,
    /// The password.
    pub password: String,
}

impl Credentials {
    /// A user with their password.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: Some(user.into()), password: password.into() }
    }

    /// A password for the user in the URL.
    pub fn password(password: impl Into<String>) -> Self {
        Self { user: None, password: password.into() }
    }
}

debug_shows!(Credentials, self, user: self.user);

/// The credentials, or why there are none.
type Fetched = Result<Credentials, String>;

/// The program's callback, kept from harming a renewal: it runs on a thread of its own, one call at
/// a time, and is waited for only briefly.
#[derive(Clone)]
pub struct CredentialsCallback {
    callback: Arc<dyn Fn() -> BoxFuture<'static, Fetched> + Send + Sync>,
    /// The callback's type, if it captures nothing and so has only one value.
    function: Option<TypeId>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    last: Option<Credentials>,
    /// The call that is under way, and when it began.
    call: Option<(Shared<BoxFuture<'static, Fetched>>, Moment)>,
}

impl CredentialsCallback {
    /// Wraps `fetch`.
    pub fn new<F, Fut, E>(fetch: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        let in_words = |fetched: Result<_, E>| fetched.map_err(|error| error.into().to_string());
        Self {
            callback: Arc::new(move || fetch().map(in_words).boxed()),
            function: (size_of::<F>() == 0).then(TypeId::of::<F>),
            state: Arc::default(),
        }
    }

    pub(super) async fn fetch(&self) -> Result<Credentials, StoreError> {
        static RUNTIME: OnceCell<Handle> = OnceCell::new();
        let start = || background::start("dlock-login", &mut Builder::new_current_thread());
        let runtime = RUNTIME.get_or_try_init(start).map_err(StoreError::unavailable)?;
        let ((answer, began), last) = {
            let State { call, last } = &mut *self.state.lock();
            let now = Moment::now();
            call.take_if(|(_, began)| now >= *began + HUNG);
            let new = || (self.clone().call(runtime, now).boxed().shared(), now);
            (call.get_or_insert_with(new).clone(), last.clone())
        };
        // A renewal can't wait. Any other caller would rather be late than log in with a stale token.
        let fetched = match last.filter(|_| background::is_background()) {
            Some(last) => {
                timeout((began + SLOW).since(Moment::now()), answer).await.unwrap_or(Ok(last))
            }
            None => answer.await,
        };
        fetched.map_err(|why| {
            StoreError::unavailable(format_args!("the credentials callback failed: {why}"))
        })
    }

    /// Starts at once, and goes on whether or not its answer is awaited.
    fn call(self, runtime: &'static Handle, now: Moment) -> impl Future<Output = Fetched> {
        let call = runtime.spawn_blocking(move || {
            let ask = AssertUnwindSafe(|| runtime.block_on(timeout(HUNG, (self.callback)())));
            let fetched = match catch_unwind(ask) {
                Ok(Ok(fetched)) => fetched,
                Ok(Err(_)) => Err(format!("no answer within {HUNG:?}")),
                Err(_) => Err("it panicked".to_owned()),
            };
            let mut state = self.state.lock();
            // If this call hung, a later one may have taken its place.
            state.call.take_if(|(_, began)| *began == now);
            if let Ok(credentials) = &fetched {
                state.last = Some(credentials.clone());
            }
            fetched
        });
        call.map(|fetched| fetched.unwrap_or_else(|error| Err(error.to_string())))
    }
}

/// Two closures may differ in what they have captured, so only clones and plain functions match.
impl PartialEq for CredentialsCallback {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
            || self.function.is_some() && self.function == other.function
    }
}
