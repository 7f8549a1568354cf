//! `doctor`.

use std::{
    process::{self, ExitCode},
    time::{Duration, Instant},
};

use dlock_runtime::{
    Lock, LockError,
    store::{Finding, Severity},
};

use crate::{
    exit::{self, Failure},
    output::{self, Format, visible},
    store::{Connection, Store},
};

pub async fn examine(store: &Store, format: Format) -> Result<ExitCode, Failure> {
    let (findings, status) = match store.connect().await {
        Ok(connection) => (check(&connection).await, exit::NO),
        Err(failure) if failure.status == exit::USAGE => return Err(failure),
        Err(Failure { status, lines }) => {
            (vec![Finding::new(Severity::Problem, "connect", lines.concat())], status)
        }
    };
    if format.json {
        output::print_json(&findings)?;
    } else {
        let rows = findings.iter().map(|Finding { severity, subject, message, .. }| {
            [format!("{severity:?}").to_lowercase(), visible(subject), visible(message)]
        });
        output::print_table(["RESULT", "CHECK", "DETAIL"], rows)?;
    }
    let ill = findings.iter().any(|finding| finding.severity == Severity::Problem);
    Ok(if ill { status.into() } else { ExitCode::SUCCESS })
}

async fn check(Connection { registry, backend }: &Connection) -> Vec<Finding> {
    let problem =
        |subject, error: LockError| Finding::new(Severity::Problem, subject, error.to_string());
    let reached = format!("the {} store answers", backend.name());
    let mut findings = vec![Finding::new(Severity::Ok, "connect", reached)];
    findings.extend(backend.diagnose().await.unwrap_or_else(|it| vec![problem("settings", it)]));

    // Shared, so that two doctors never find each other in the way.
    let trial = Lock::new(format_args!("dlock-doctor:{}", process::id())).shared();
    let trial = trial.registry(registry).label("dlock doctor").wait(Duration::from_secs(2));
    let began = Instant::now();
    findings.push(match trial.run(async |_| ()).await {
        Ok(()) => {
            let took = format!("took and released a trial lock in {:.1?}", began.elapsed());
            Finding::new(Severity::Ok, "lock", took)
        }
        Err(error) => problem("lock", error),
    });
    registry.shutdown(Duration::ZERO).await;
    findings
}
