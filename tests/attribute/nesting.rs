//! Annotated functions call each other without overflowing the compiler or swelling their futures.

use std::hint::black_box;

use dlock_runtime::{configure, distributed_lock};
use futures_util::future::BoxFuture;
use tracing::instrument;

use crate::{Result, on_memory, sleep};

/// Defines functions that each call the next, and count the calls. The last calls what follows `=>`.
macro_rules! chain {
    ($(#[$attr:meta])* $name:ident => $next:ident) => {
        $(#[$attr])*
        async fn $name(text: &str) -> Result<usize> {
            Ok($next(text).await? + 1)
        }
    };
    ($(#[$attr:meta])* $name:ident $next:ident $($rest:tt)*) => {
        chain!($(#[$attr])* $name => $next);
        chain!($(#[$attr])* $next $($rest)*);
    };
}

async fn end(_: &str) -> Result<usize> {
    sleep(0).await;
    Ok(0)
}

#[tokio::test(start_paused = true)]
async fn a_chain_is_as_deep_as_one_of_plain_functions() {
    chain! {
        #[distributed_lock(key = "k")]
        a0 a1 a2 a3 a4 a5 a6 a7 b0 b1 b2 b3 b4 b5 b6 b7
        c0 c1 c2 c3 c4 c5 c6 c7 d0 d1 d2 d3 d4 d5 d6 d7 => end
    }
    on_memory(async |_| assert_eq!(a0("x").await, Ok(32))).await;
}

#[tokio::test(start_paused = true)]
async fn a_deep_chain_is_send() {
    chain! {
        #[distributed_lock(key = "k")]
        a0 a1 a2 a3 a4 a5 a6 a7 b0 b1 b2 b3 b4 b5 b6 b7 => end
    }
    chain! {
        #[instrument]
        #[distributed_lock(key = "k")]
        i0 i1 i2 i3 i4 i5 i6 i7 => end
    }
    let registry = configure().fallback("memory://").connect().await.unwrap();
    assert_eq!(tokio::spawn(registry.scope(a0("x"))).await.unwrap(), Ok(16));
    assert_eq!(tokio::spawn(registry.scope(i0("x"))).await.unwrap(), Ok(8));
}

#[tokio::test(start_paused = true)]
async fn a_function_that_boxes_its_future_starts_the_count_anew() {
    chain! {
        #[distributed_lock(key = "k")]
        a0 a1 a2 a3 a4 a5 a6 a7 b0 b1 b2 b3 => middle
    }
    #[distributed_lock(key = "k")]
    fn middle(text: &str) -> BoxFuture<'_, Result<usize>> {
        Box::pin(c0(text))
    }
    chain! {
        #[distributed_lock(key = "k")]
        c0 c1 c2 c3 c4 c5 c6 c7 d0 d1 d2 d3 => end
    }
    let registry = configure().fallback("memory://").connect().await.unwrap();
    assert_eq!(tokio::spawn(registry.scope(a0("x"))).await.unwrap(), Ok(24));
}

#[test]
fn a_future_is_little_larger_than_without_the_attribute() {
    macro_rules! size {
        ($($lock:meta)?) => {{
            $(#[$lock])?
            async fn first(buffer: [u8; 8192]) -> Result<u8> {
                sleep(0).await;
                Ok(black_box(&buffer)[0])
            }
            size_of_val(&first([0; 8192]))
        }};
    }
    let lease = size!(distributed_lock(key = "k"));
    let leader = size!(distributed_lock(key = "k", leader = true));
    assert!(lease.max(leader) < size!() + 1024, "{lease} and {leader} against {}", size!());
}
