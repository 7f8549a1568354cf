//! Functions compile and behave as they do without the attribute.

use std::{fmt::Display, rc::Rc, sync::Arc, time::Duration};

use dlock_runtime::{Lease, Lock, LockError, distributed_lock};
use tracing::{Span, instrument};

use crate::{Log, Result, is_taken, on_memory, sleep};

#[tokio::test(start_paused = true)]
async fn return_types_coerce_and_infer() {
    #[distributed_lock(key = "k")]
    async fn opaque(text: &str) -> anyhow::Result<impl Display> {
        Ok(text.parse::<u8>()?)
    }
    #[distributed_lock(key = "k", on_busy = Ok(Box::new('b')))]
    async fn boxed(early: bool) -> Result<Box<dyn Display + Send>> {
        if early {
            return Ok(Box::new(1));
        }
        Ok(Box::new("late"))
    }
    #[distributed_lock(key = "k")]
    async fn borrowed(text: &mut String) -> Result<&mut str> {
        text.push('b');
        Ok(text)
    }
    #[distributed_lock(key = "k")]
    async fn generic<T, const N: usize>(items: [T; N], extra: impl Display) -> Result<String>
    where
        T: Display,
    {
        Ok(format!("{}{extra}", items[0]))
    }
    on_memory(async |_| {
        assert_eq!(opaque("7").await.unwrap().to_string(), "7");
        assert_eq!(boxed(true).await.unwrap().to_string(), "1");
        assert_eq!(boxed(false).await.unwrap().to_string(), "late");
        assert_eq!(borrowed(&mut "a".to_owned()).await.unwrap(), "ab");
        assert_eq!(generic([Rc::new(1)], 2).await.unwrap(), "12");
    })
    .await;
}

struct Account<T> {
    id: T,
    balance: u32,
}

impl<T: Display> Account<T> {
    #[distributed_lock(key = "account:{self.id}")]
    async fn deposit(&mut self, mut amount: u32) -> Result<&mut Self> {
        amount += 1;
        self.balance += amount;
        Ok(self)
    }

    #[distributed_lock(key = "account:{self.id}")]
    async fn read(self: Arc<Self>) -> Result<u32> {
        assert!(is_taken("account:7").await);
        Ok(self.balance)
    }

    #[distributed_lock(key = "account:{self.id}", on_busy = Ok(self))]
    async fn emptied(mut self) -> Result<Self> {
        self.balance = 0;
        Ok(Self { ..self })
    }
}

#[tokio::test(start_paused = true)]
async fn methods_take_self_in_every_way() {
    on_memory(async |_| {
        let mut account = Account { id: 7, balance: 0 };
        assert_eq!(account.deposit(4).await.unwrap().balance, 5);
        assert_eq!(Arc::new(account.emptied().await.unwrap()).read().await, Ok(0));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn recursion_re_enters_with_one_token() {
    #[distributed_lock(key = "k")]
    async fn tokens(depth: u8, #[lease] lease: Lease) -> Result<Vec<u64>> {
        let mut all = if depth == 0 { Vec::new() } else { Box::pin(tokens(depth - 1)).await? };
        all.push(lease.token());
        Ok(all)
    }
    on_memory(async |_| {
        let all = tokens(3).await.unwrap();
        assert_eq!(all, [all[0]; 4]);
    })
    .await;
}

/// Notes its name when dropped, and whether the lease in `slot` was held then.
struct Noisy(&'static str, Log, Arc<parking_lot::Mutex<Option<Lease>>>);

impl Drop for Noisy {
    fn drop(&mut self) {
        let released = self.2.lock().as_ref().is_some_and(|lease| !lease.is_held());
        self.1.note(format!("{}{}", self.0, if released { " too late" } else { "" }));
    }
}

/// Defines one method, with or without the attribute.
macro_rules! dropping {
    ($(#[$lock:meta])? $name:ident($($supplied:tt)*), $lease:expr) => {
        $(#[$lock])?
        async fn $name(
            self,
            _: Self,
            (used, _): (Self, Self),
            [_first, ..]: [Self; 2],
            _unused: Self,
            seconds: u64,
            $($supplied)*
        ) -> Result {
            *used.2.lock() = $lease;
            let _local = Self("local", used.1.clone(), used.2.clone());
            sleep(seconds).await;
            Ok(())
        }
    };
}

impl Noisy {
    dropping!(#[distributed_lock(key = "k")] locked(#[lease] lease: Lease), Some(lease));
    dropping!(plain(), None);
}

#[tokio::test(start_paused = true)]
async fn arguments_drop_in_the_usual_order_and_before_the_release() {
    macro_rules! drops {
        ($method:ident, $seconds:expr) => {{
            let (log, slot) = (Log::default(), Arc::default());
            let new = |name| Noisy(name, log.clone(), Arc::clone(&slot));
            let (pair, array) = ((new("b"), new("c")), [new("d"), new("e")]);
            let call = new("self").$method(new("a"), pair, array, new("f"), $seconds);
            _ = tokio::time::timeout(Duration::from_secs(5), call).await;
            log.take()
        }};
    }
    on_memory(async |_| {
        assert_eq!(drops!(locked, 0), drops!(plain, 0));
        assert_eq!(drops!(locked, 9), drops!(plain, 9), "when cancelled");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_panic_frees_the_key() {
    #[distributed_lock(key = "k")]
    async fn explode() -> Result {
        panic!("on purpose")
    }
    on_memory(async |_| {
        let call = futures_util::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(explode()));
        assert!(call.await.is_err());
        assert_eq!(Lock::new("k").wait(Duration::ZERO).run(async |_| ()).await, Ok(()));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn instrument_goes_above_or_below() {
    struct Opaque;
    fn span() -> &'static str {
        Span::current().metadata().unwrap().name()
    }
    #[instrument(skip(lease))]
    #[distributed_lock(key = "k:{id}")]
    async fn above(id: u8, #[lease] lease: Lease) -> Result<(&'static str, bool)> {
        Ok((span(), lease.is_held()))
    }
    #[distributed_lock(key = "k:{id}")]
    #[instrument(err)]
    async fn below(id: u8, #[lease] lease: Lease) -> Result<bool> {
        Ok(lease.is_held() && Span::current().id().is_some())
    }
    #[distributed_lock(key = "k:{id}")]
    #[instrument(skip(lease, id), fields(token = lease.token()))]
    async fn naming((id, _): (u8, u8), _: Opaque, #[lease] lease: Lease) -> Result<&'static str> {
        Ok(span())
    }
    #[distributed_lock(key = "busy", wait = "0s", on_busy = Ok(span()))]
    #[instrument(skip_all)]
    async fn waiting(_: Opaque) -> Result<&'static str> {
        Ok("granted")
    }
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry());
    on_memory(async |memory| {
        let _rival = memory.hold("busy");
        assert_eq!(waiting(Opaque).await, Ok("waiting"));
        assert_eq!(above(1).await, Ok(("above", true)));
        assert_eq!(below(1).await, Ok(true));
        assert_eq!(naming((1, 2), Opaque).await, Ok("naming"));
    })
    .await;
}

/// `#[tokio::main]`, like a web framework's attribute, must get the function with its lock.
#[test]
fn an_instrument_that_must_go_first_leaves_other_attributes_below() {
    #[distributed_lock(key = "k", backend = "absent")]
    #[tokio::main(flavor = "current_thread")]
    #[instrument(skip(lease))]
    async fn blocking(#[lease] lease: Lease) -> Result<u64> {
        Ok(lease.token())
    }
    assert!(matches!(blocking(), Err(LockError::Config { .. })));
}

#[tokio::test(start_paused = true)]
async fn the_expansion_neither_hides_nor_uses_the_users_names() {
    macro_rules! define {
        ($name:ident($param:ident: $ty:ty), $key:expr, $ttl:literal, $body:block) => {
            #[distributed_lock(key = $key, ttl = $ttl)]
            async fn $name($param: $ty, #[cfg(any())] absent: Missing, id: ()) -> Result<bool> $body
        };
    }
    define!(made(id: u8), "made:{id}", "1s", { Ok(id == 1 && is_taken("made:1").await) });

    #[distributed_lock(key = "{site}:{lock}", on_busy = Ok(error))]
    async fn clashing(site: u8, lock: u8, guard: u8, body: u8, value: u8, error: u8) -> Result<u8> {
        #![allow(clippy::identity_op)]
        Ok(site + lock + guard + body + value + error + 0)
    }
    on_memory(async |_| {
        assert_eq!(made(1, ()).await, Ok(true));
        assert_eq!(clashing(1, 2, 3, 4, 5, 6).await, Ok(21));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn of_two_attributes_the_lower_is_taken_first() {
    #[distributed_lock(key = "upper", on_busy = Ok(is_taken("lower").await))]
    #[distributed_lock(key = "lower")]
    async fn both() -> Result<bool> {
        Ok(false)
    }
    on_memory(async |memory| {
        let _rival = memory.hold("upper");
        assert_eq!(both().await, Ok(true));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_lower_of_two_attributes_sees_into_a_pattern() {
    #[distributed_lock(key = "from:{from}")]
    #[distributed_lock(key = "to:{to}")]
    async fn both((from, to): (u8, u8)) -> Result<bool> {
        Ok(is_taken("from:1").await && is_taken("to:2").await)
    }
    on_memory(async |_| assert_eq!(both((1, 2)).await, Ok(true))).await;
}

#[tokio::test(start_paused = true)]
async fn a_body_that_may_run_again_can_format_self() {
    #[derive(Clone, Debug)]
    struct Node;

    impl Node {
        #[distributed_lock(key = "k", leader = true)]
        async fn owned(self) -> Result<String> {
            Ok(format!("{self:?} {{self}} {}", "{self}"))
        }
        #[distributed_lock(key = "k", leader = true)]
        async fn lent(&mut self) -> Result<String> {
            assert_ne!(format!("{self:?}",), "{self:?}");
            Ok(format!("{self:?}"))
        }
    }
    on_memory(async |_| {
        assert_eq!(Node.owned().await.unwrap(), "Node {self} {self}");
        assert_eq!(Node.lent().await.unwrap(), "Node");
    })
    .await;
}

/// Clippy says what it would without the attribute, so each expectation is met.
#[tokio::test(start_paused = true)]
async fn clippy_sees_the_body_and_the_signature() {
    #[distributed_lock(key = "k", leader = true)]
    #[forbid(clippy::no_effect_underscore_binding, clippy::used_underscore_binding)]
    #[forbid(clippy::diverging_sub_expression, clippy::shadow_same)]
    #[expect(clippy::needless_return, clippy::needless_lifetimes)]
    async fn first<'a>(#[expect(clippy::ptr_arg)] all: &'a Vec<u8>, _spare: u8) -> Result<&'a u8> {
        return Ok(all.iter().min().unwrap());
    }
    on_memory(async |_| assert_eq!(first(&vec![2, 1], 0).await, Ok(&1))).await;
}

#[tokio::test(start_paused = true)]
async fn on_error_has_the_copy_variables_of_a_pattern() {
    #[distributed_lock(key = "k", max_hold = "1s", on_error = |_| format!("no text for {id}"))]
    async fn slow((id, text): (u8, String)) -> String {
        sleep(2).await;
        text
    }
    on_memory(async |_| assert_eq!(slow((7, String::new())).await, "no text for 7")).await;
}
