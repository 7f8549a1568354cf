//! A store outside dlock can be configured, used and tested like one inside it.

mod ledger;

use std::{error::Error, io, time::Duration};

use dlock_runtime::{
    Config, Lock, LockError,
    store::{Endpoint, Suite},
};

use self::ledger::Ledger;

#[tokio::test]
async fn it_keeps_the_contract() {
    Suite::new(Ledger::default(), Endpoint::new("ledger://host")).run().await;
}

#[tokio::test]
#[should_panic = "expected Gone"]
async fn the_suite_finds_a_store_that_ignores_tickets() {
    let ledger = Ledger::default();
    ledger.0.lock().ignores_tickets = true;
    Suite::new(ledger, Endpoint::new("ledger://host")).follows_the_model().await;
}

#[tokio::test]
async fn a_config_file_names_it_and_it_reads_its_url_and_tls() {
    let url = "Ledger://app:p%40ss@One,two:7/books?Page=2&timeout=1s";
    let file = serde_json::json!({ "backends": { "main": { "url": url, "tls": {} } } });
    let ledger = Ledger::default();
    let config = serde_json::from_value::<Config>(file).unwrap().scheme("ledger", ledger.clone());
    let (near, far) = tokio::try_join!(config.clone().connect(), config.connect()).unwrap();
    let read = r#"Some("app") Some("p@ss") [("one", 99), ("two", 7)] books [("page", "2")] true"#;
    assert_eq!(ledger.0.lock().greetings, [read; 2]);

    let guard = Lock::new("k").registry(&near).acquire().await.unwrap();
    let rival = Lock::new("k").registry(&far);
    let tried = rival.clone().wait(Duration::ZERO).acquire().await;
    assert!(matches!(tried, Err(LockError::Busy { .. })), "{tried:?}");
    let first = guard.lease().token();
    let (second, _) = tokio::join!(rival.run(async |lease| lease.token()), guard.release());
    assert!(second.unwrap() > first);
}

#[tokio::test]
async fn its_own_error_is_the_source_of_dlocks() {
    use dlock_runtime::store::*;

    struct Refusing;

    #[async_trait]
    impl Connect for Refusing {
        async fn connect(&self, _: Setup) -> Result<std::sync::Arc<dyn Store>, StoreError> {
            Err(StoreError::unavailable("no route").caused_by(io::Error::from_raw_os_error(113)))
        }
    }

    let config = Config::default().scheme("far", Refusing).backend("main", "far://host");
    let error = config.connect().await.unwrap_err();
    let cause: &io::Error = error.source().unwrap().downcast_ref().unwrap();
    assert_eq!(cause.raw_os_error(), Some(113));
}

#[tokio::test]
async fn the_same_settings_can_be_installed_twice() {
    let config = || Config::default().scheme("ledger", Ledger::default());
    for _ in 0..2 {
        config().backend("main", "ledger://host").install().await.unwrap();
    }
}
