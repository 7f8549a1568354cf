//! Bad input gets a quick error that names the cause, and no body runs.

use dlock_testkit::Port;

use crate::harness::*;

const PASSWORD: &str = "hunter2";

fn with_password(url: &str) -> String {
    let (scheme, rest) = url.split_once("://").unwrap();
    format!("{scheme}://stranger:{PASSWORD}@{}", rest.rsplit('@').next().unwrap())
}

/// Checks that the error names the backend and one of `causes`, and keeps the password to itself.
#[track_caller]
fn assert_names(error: &LockError, causes: &[&str]) {
    let text = error.to_string().to_lowercase();
    assert!(causes.iter().any(|cause| text.contains(cause)), "{text:?} names none of {causes:?}");
    assert!(!format!("{error} {error:?}").contains(PASSWORD), "{error:?}");
}

async fn connect_error(bed: &Bed, url: &str) -> LockError {
    let error =
        promptly(bed.connect(url)).await.err().unwrap_or_else(|| panic!("{url} was accepted"));
    assert_eq!(error.backend(), "store");
    error
}

pub async fn a_mistyped_scheme_or_option_is_refused(bed: Bed) {
    for (url, cause) in [
        (format!("x{}", bed.url), "scheme"),
        (format!("{}?tiemout=5", bed.url), "option"),
        (format!("{}?timeout={PASSWORD}", bed.url), "duration"),
    ] {
        let error = connect_error(&bed, &url).await;
        assert_is!(&error, LockError::Config { .. });
        assert_names(&error, &[cause, "tiemout"]);
    }
}

pub async fn a_url_with_spaces_around_it_and_a_capital_scheme_is_the_same_store(bed: Bed) {
    let (scheme, rest) = bed.url.split_once(':').unwrap();
    let untidy =
        Client(bed.connect(&format!(" {}:{rest}\r\n", scheme.to_uppercase())).await.unwrap());
    let _holder = Call::hold(bed.client().await.lock(KEY)).await;
    assert_is!(try_once(untidy.lock(KEY)).await, Err(LockError::Busy { .. }));
}

pub async fn a_bad_port_is_refused(bed: Bed) {
    for port in [":99999", ":x"] {
        let url = bed.deployment.servers().iter().fold(with_password(&bed.url), |url, server| {
            url.replace(&format!(":{}", server.port()), port)
        });
        let error = connect_error(&bed, &url).await;
        assert_is!(&error, LockError::Config { .. });
        assert_names(&error, &["port"]);
    }
}

pub async fn an_unreachable_server_is_named(bed: Bed) {
    let closed: Vec<_> =
        bed.deployment.servers().iter().map(|server| (server.address(), Port::reserve())).collect();
    let nowhere: Vec<_> =
        closed.iter().map(|(_, port)| format!("127.0.0.1:{}", port.number())).collect();
    let url = closed
        .iter()
        .zip(&nowhere)
        .fold(with_password(&bed.url), |url, ((from, _), to)| url.replace(from, to));
    let error = connect_error(&bed, &url).await;
    assert_is!(&error, LockError::Unavailable { .. });
    assert_names(&error, &nowhere.iter().map(String::as_str).collect::<Vec<_>>());
}

pub async fn a_wrong_password_is_refused_and_not_repeated(bed: Bed) {
    let error = connect_error(&bed, &with_password(&bed.url)).await;
    assert_is!(&error, LockError::Config { .. });
    assert_names(&error, &["password", "authentication"]);
}

pub async fn an_unknown_backend_is_named_beside_the_known_ones(bed: Bed) {
    let error = refusal(bed.client().await.lock(KEY).backend("elsewhere")).await;
    assert_is!(&error, LockError::Config { .. });
    assert_names(&error, &["elsewhere"]);
    assert_names(&error, &["store"]);
}

pub async fn an_empty_or_overlong_key_is_invalid(bed: Bed) {
    let client = bed.client().await;
    for (key, cause) in
        [(String::new(), "empty"), ("x".repeat(1025), "1025"), ("é".repeat(513), "1026")]
    {
        let errors = [
            refusal(client.lock(&key)).await,
            refusal(client.lock_all(&[KEY, &key])).await,
            client.admin().inspect(&key).await.unwrap_err(),
        ];
        for error in errors {
            assert_is!(&error, LockError::InvalidKey { .. });
            assert_names(&error, &[cause]);
        }
    }
    client.sees_no_claims().await;
}

pub async fn a_zero_or_absurd_setting_is_refused(bed: Bed) {
    let client = bed.client().await;
    let lock = || client.lock(KEY);
    for (lock, cause) in [
        (lock().ttl(Duration::ZERO), "ttl"),
        (lock().ttl(millis(1)), "ttl"),
        (lock().ttl(Duration::MAX), "ttl"),
        (lock().max_hold(Duration::ZERO), "max_hold"),
        (lock().min_hold(Duration::MAX), "min_hold"),
        (lock().permits(0), "permits"),
    ] {
        let error = refusal(lock).await;
        assert_is!(&error, LockError::Config { .. });
        assert_names(&error, &[cause]);
    }
    client.sees_no_claims().await;
}

pub async fn the_longest_ttl_and_wait_work(bed: Bed) {
    token(bed.client().await.lock(KEY).ttl(seconds(86_400)).wait(Duration::MAX)).await.unwrap();
}
