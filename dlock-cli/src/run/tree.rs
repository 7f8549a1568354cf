//! The descendants of this process.
//!
//! They are found by parentage, not by process group: the command stays in dlock's group, where
//! the terminal, a pipeline and job control expect it, and a daemon would leave any group.

use std::{collections::HashMap, process, thread, time::Duration};

use rustix::{
    io::Errno,
    process::{Pid, Signal, WaitOptions, kill_process, wait},
};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// Sends `signals` to every descendant, parents first, so that no script sees a step end and
/// begins the next.
pub fn signal(signals: &[Signal]) {
    // Only an unsupported system fails here. `kill` then goes on waiting, so no lock is freed early.
    let Ok(mut system) = System::new() else { return };
    let parents_only = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, parents_only);
    let mut children = HashMap::<_, Vec<_>>::new();
    for (pid, process) in system.processes() {
        children.entry(process.parent().map(sysinfo::Pid::as_u32)).or_default().push(pid.as_u32());
    }
    let mut next = children.remove(&Some(process::id())).unwrap_or_default();
    while let Some(pid) = next.pop() {
        next.extend(children.remove(&Some(pid)).into_iter().flatten());
        if let Some(pid) = Pid::from_raw(pid.cast_signed()) {
            signals.iter().for_each(|signal| _ = kill_process(pid, *signal));
        }
    }
}

/// Collects the children that have ended, giving each one's raw wait status to `ended`, and
/// returns whether any are left. Orphans are adopted, so no child means no descendant.
pub fn reap(mut ended: impl FnMut(Pid, i32)) -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => ended(pid, status.as_raw()),
            Err(Errno::CHILD) => return false,
            Ok(None) | Err(_) => return true,
        }
    }
}

/// Kills every descendant, those started meanwhile too, and returns when none is left.
pub fn kill() {
    let mut pause = Duration::from_millis(1);
    while reap(|_, _| ()) {
        signal(&[Signal::KILL]);
        thread::sleep(pause);
        // One that is stuck in the kernel, or belongs to another user, may take very long.
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}
