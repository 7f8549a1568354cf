use std::time::Duration;

use dlock_runtime::{BackendConfig, Config, Credentials, Lock, LockError, configure};
use serde_json::json;

async fn refusal(config: Config) -> String {
    let error = config.connect().await.unwrap_err();
    assert!(matches!(error, LockError::Config { .. }), "{error:?}");
    error.to_string()
}

async fn backend_of(config: Config, lock: Lock) -> Result<String, LockError> {
    let registry = config.connect().await?;
    lock.registry(&registry).run(async |lease| lease.backend().to_owned()).await
}

fn two() -> Config {
    configure().backend("a", "memory://a").backend("b", "memory://b")
}

#[tokio::test]
async fn a_call_before_install_says_what_to_do() {
    let error = Lock::new("k").run(async |_| unreachable!()).await.unwrap_err();
    assert!(matches!(error, LockError::Config { .. }) && error.to_string().contains("install()"));
}

#[tokio::test]
async fn nothing_falls_back_silently() {
    let error = backend_of(two(), Lock::new("k")).await.unwrap_err().to_string();
    assert!(error.contains("no default"), "{error}");
    let one = configure().backend("a", "memory://");
    let error = backend_of(one, Lock::new("k").backend("c")).await.unwrap_err().to_string();
    assert!(error.contains(r#"no backend is named "c" (configured: "a")"#), "{error}");
    let error = backend_of(two().unused("c"), Lock::new("k").backend("c")).await.unwrap_err();
    assert!(error.to_string().contains("marked unused"), "{error}");
}

#[tokio::test]
async fn defaults_aliases_and_fallbacks_serve_names() {
    let named = |name| Lock::new("k").backend(name);
    assert_eq!(backend_of(two().default_backend("b"), Lock::new("k")).await.unwrap(), "b");
    assert_eq!(backend_of(two().alias("c", "a"), named("c")).await.unwrap(), "c");
    assert_eq!(backend_of(two().fallback("memory://"), named("d")).await.unwrap(), "(fallback)");
}

#[tokio::test]
async fn case_and_spaces_do_not_split_a_lock() {
    let clean = configure().namespace("shop").backend("main", "memory://typed");
    let typed =
        configure().namespace(" Shop\r\n").backend(" MAIN ", " Memory://Typed?TimeOut = 1S\r\n");
    let (clean, typed) = (clean.connect().await.unwrap(), typed.connect().await.unwrap());
    let _held = Lock::new("k").registry(&clean).acquire().await.unwrap();
    let rival = Lock::new("k").registry(&typed).backend("Main ").wait(Default::default());
    assert!(matches!(rival.acquire().await, Err(LockError::Busy { .. })));
}

#[tokio::test]
async fn wrong_settings_name_their_cause() {
    let memory = || configure().backend("a", "memory://");
    for (config, cause) in [
        (configure(), "there is no backend"),
        (memory().backend("A", "memory://"), "given twice"),
        (memory().alias("b", "c"), r#"no backend is named "c""#),
        (memory().default_backend("c"), r#"no backend is named "c""#),
        (memory().namespace("a/b"), "namespace"),
        (configure().backend("a", "etcd://host"), "no backend has the scheme etcd://"),
        (configure().backend("a", BackendConfig::new("memory://").table("t")), "are for SQL"),
        (configure().backend("a", "memory://?timeout=0s"), "from 10ms to 1h"),
        (configure().backend("a", "memory://?timeout=5"), "such as timeout=2s"),
        (configure().backend("a", "memory://?timeout=1s&timeout=2s"), "given twice"),
        (configure().backend("a", BackendConfig::new("memory://").timeout(Duration::MAX)), "1h"),
    ] {
        let error = refusal(config).await;
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_misplaced_password_is_never_shown() {
    for config in [
        configure().backend("a", "user:hunter2@host"),
        configure().backend("a", "hunter2"),
        configure().backend("a", "etcd://user:hunter2@host"),
        configure().backend("redis://:hunter2@host", "a"),
        configure().backend("a", "memory://").default_backend("redis://:hunter2@host"),
        configure().backend("a", "memory://").alias("b", "redis://:hunter2@host"),
        configure().backend("a", "memory://").namespace("redis://:hunter2@host"),
    ] {
        let shown = format!("{config:?} {}", refusal(config.clone()).await);
        assert!(!shown.contains("hunter2"), "{shown}");
    }
    let error = serde_json::from_value::<Config>(json!({ "backends": "redis://:hunter2@host" }));
    assert!(!error.unwrap_err().to_string().contains("hunter2"));
}

#[tokio::test]
async fn settings_deserialise_and_refuse_unknown_fields() {
    let settings = json!({
        "namespace": "Shop",
        "backends": { "a": "memory://", "b": { "url": "memory://b", "timeout": "500ms" } },
        "default": "b",
        "aliases": { "c": "a" },
        "unused": ["d"],
    });
    let config: Config = serde_json::from_value(settings).unwrap();
    assert_eq!(backend_of(config.clone(), Lock::new("k")).await.unwrap(), "b");
    assert_eq!(backend_of(config, Lock::new("k").backend("c")).await.unwrap(), "c");

    let typo = json!({ "backends": { "a": { "url": "memory://", "tabel": "t" } } });
    assert!(serde_json::from_value::<Config>(typo).unwrap_err().to_string().contains("tabel"));
}

#[tokio::test]
async fn names_share_a_backend_only_if_they_share_their_callback() {
    let login = |user: &'static str| {
        let fetch = move || async move { Ok::<_, LockError>(Credentials::new(user, "secret")) };
        BackendConfig::new("memory://").credentials(fetch)
    };
    let reader = login("reader");
    let config = configure().backend("a", reader.clone()).backend("b", reader);
    let registry = config.backend("c", login("writer")).connect().await.unwrap();
    let _held = Lock::new("k").registry(&registry).backend("a").acquire().await.unwrap();
    for (name, holders) in [("b", 1), ("c", 0)] {
        assert_eq!(
            registry.backend(name).unwrap().inspect("k").await.unwrap().holders.len(),
            holders
        );
    }
}
