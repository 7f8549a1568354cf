//! Trait methods, native and under `#[async_trait]`.

use async_trait::async_trait;
use dlock_runtime::{Lease, LockError, distributed_lock};
use tracing::instrument;

use crate::{Result, is_taken, on_memory, sleep};

#[derive(Debug)]
struct Shop {
    tenant: &'static str,
    sales: u32,
}

trait Native {
    fn key(&self, id: u8) -> impl Future<Output = Result<String>> + Send;
}

impl Native for Shop {
    #[distributed_lock(key = "{self.tenant}:{id}")]
    async fn key(&self, id: u8, #[lease] lease: Lease) -> Result<String> {
        Ok(lease.key().to_owned())
    }
}

#[async_trait]
trait Boxed {
    async fn sell(&mut self, id: u8, note: &str) -> anyhow::Result<bool>;
    async fn parts(&self, pair: (String, u8), other: &(u8, u8), unused: u8) -> Result<String>;
    async fn above(&self, id: u8) -> Result<bool>;
    async fn below(&self, id: u8) -> Result<bool>;
    async fn lead(&mut self, name: String) -> Result<String>;

    #[distributed_lock(key = "default", on_error = |_| false)]
    async fn provided(&self, #[lease] lease: Lease) -> bool {
        lease.is_held()
    }
}

#[async_trait]
impl Boxed for Shop {
    #[distributed_lock(key = "{self.tenant}:{id}", wait = "0s")]
    async fn sell(&mut self, id: u8, #[lease] lease: &Lease, note: &str) -> anyhow::Result<bool> {
        sleep(1).await;
        self.sales += note.parse::<u32>()?;
        Ok(is_taken(lease.key()).await)
    }

    #[distributed_lock(key = "{a}:{b}", on_busy = Ok(a))]
    async fn parts(
        &self,
        (a, _): (String, u8),
        &(b, _): &(u8, u8),
        _: u8,
        #[lease] lease: Lease,
    ) -> Result<String> {
        Ok(lease.key().to_owned())
    }

    #[instrument]
    #[distributed_lock(key = "k:{id}")]
    async fn above(&self, id: u8) -> Result<bool> {
        Ok(is_taken("k:1").await)
    }

    #[distributed_lock(key = "k:{id}")]
    #[instrument(skip(lease))]
    async fn below(&self, id: u8, #[lease] lease: Lease) -> Result<bool> {
        Ok(is_taken(lease.key()).await)
    }

    #[distributed_lock(key = "k", leader = true, max_hold = "5s")]
    async fn lead(&mut self, name: String) -> Result<String> {
        self.sales += 1;
        sleep(if self.sales == 1 { 9 } else { 0 }).await;
        Ok(name + &self.sales.to_string())
    }
}

fn shop() -> Shop {
    Shop { tenant: "acme", sales: 0 }
}

#[tokio::test(start_paused = true)]
async fn a_native_trait_method_is_send() {
    on_memory(async |_| assert_eq!(shop().key(7).await.unwrap(), "acme:7")).await;
}

#[tokio::test(start_paused = true)]
async fn under_async_trait_the_lock_is_held_while_the_body_runs() {
    on_memory(async |_| {
        let (mut first, mut second) = (shop(), shop());
        let first: &mut dyn Boxed = &mut first;
        let calls = (first.sell(1, "2"), second.sell(1, "2"));
        assert!(!is_taken("acme:1").await, "building the future takes nothing");
        let (won, lost) = tokio::join!(biased; calls.0, calls.1);
        assert!(won.unwrap());
        assert!(matches!(lost.unwrap_err().downcast(), Ok(LockError::Busy { .. })));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn async_trait_keeps_patterns_defaults_instrument_and_leaders() {
    on_memory(async |_| {
        assert_eq!(shop().parts(("a".into(), 0), &(2, 0), 0).await.unwrap(), "a:2");
        assert!(shop().provided().await);
        assert_eq!((shop().above(1).await, shop().below(1).await), (Ok(true), Ok(true)));
        assert_eq!(shop().lead("term".into()).await.unwrap(), "term2");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn under_async_trait_a_reference_that_the_body_ignores_need_not_be_send() {
    #[async_trait]
    trait Ignoring<T> {
        async fn ignore(&self, a: &T, b: &T, c: &(u8, T)) -> Result<bool>;
    }
    #[async_trait]
    impl<T: std::fmt::Display> Ignoring<T> for Shop {
        #[distributed_lock(key = "{name}")]
        async fn ignore(&self, _: &T, name: &T, &(id, _): &(u8, T)) -> Result<bool> {
            Ok(is_taken(&id.to_string()).await)
        }
    }
    let one = || std::rc::Rc::new(1);
    on_memory(async |_| assert_eq!(shop().ignore(&one(), &one(), &(1, one())).await, Ok(true)))
        .await;
}
