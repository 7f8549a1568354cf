//! The runtime's modules import one way.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// Each module may import only those before it.
const ORDER: [&str; 14] = [
    "background",
    "store",
    "stores",
    "error",
    "site",
    "client",
    "driver",
    "config",
    "registry",
    "lease",
    "lock",
    "fence",
    "transaction",
    "expansion",
];

/// The Rust files of `module`, with their code.
fn sources(module: &str) -> Vec<(PathBuf, String)> {
    let (mut paths, mut found) =
        (vec![root().join(module), root().join(module).with_extension("rs")], Vec::new());
    while let Some(path) = paths.pop() {
        if let Ok(folder) = fs::read_dir(&path) {
            paths.extend(folder.map(|entry| entry.unwrap().path()));
        } else if let (Some("rs"), Ok(text)) =
            (path.extension().and_then(|it| it.to_str()), fs::read_to_string(&path))
        {
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            found.push((path, code.collect()));
        }
    }
    assert!(!found.is_empty(), "there is no module {module}");
    found
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("dlock-runtime/src")
}

/// The first step of each path in `code` that starts at the crate's root.
fn imports(code: &str) -> Vec<&str> {
    let mut steps = Vec::new();
    for rest in code.split("crate::").skip(1) {
        if !rest.starts_with('{') {
            steps.push(rest);
            continue;
        }
        let mut depth = 0;
        for (at, sign) in rest.char_indices() {
            depth += i32::from(sign == '{') - i32::from(sign == '}');
            match (sign, depth) {
                (_, 0) => break,
                ('{' | ',', 1) => steps.push(rest[at + 1..].trim_start()),
                _ => {}
            }
        }
    }
    let names =
        steps.iter().filter_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_').next());
    names.filter(|name| !name.is_empty()).collect()
}

#[test]
fn each_module_imports_only_those_before_it() {
    let files = fs::read_dir(root()).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(files.filter(|path| !path.ends_with("lib.rs")).count(), ORDER.len());
    for (place, module) in ORDER.iter().enumerate() {
        for (path, code) in sources(module) {
            // `seeded` is the property tests' setting.
            let is_allowed = |name: &&str| ORDER[..=place].contains(name) || *name == "seeded";
            assert_eq!(
                imports(&code).into_iter().find(|name| !is_allowed(name)),
                None,
                "in {path:?}"
            );
            let levels = path.strip_prefix(root()).unwrap().iter().count()
                - usize::from(path.ends_with("mod.rs"));
            assert!(
                !code.contains(&format!("use {}", "super::".repeat(levels)))
                    || code.contains("mod tests"),
                "{path:?}"
            );
        }
    }
}

#[test]
fn the_built_in_stores_use_only_what_is_public() {
    for (path, code) in sources("stores") {
        let is_allowed = |name: &&str| ["store", "stores", "seeded"].contains(name);
        assert_eq!(imports(&code).into_iter().find(|name| !is_allowed(name)), None, "in {path:?}");
    }
    for (path, code) in sources("store") {
        assert!(!code.contains("pub(crate)"), "{path:?} has something that only dlock can use");
    }
}

#[test]
fn the_client_has_no_clock_lock_or_task() {
    for (path, code) in sources("client") {
        for word in
            ["::now()", "Instant", "Mutex", "Atomic", "tokio", "async", "tracing", "fastrand::u"]
        {
            assert!(!code.contains(word), "{path:?} has {word}");
        }
    }
}

#[test]
fn imports_are_found_in_paths_and_groups() {
    let code = "use crate::{a::{x, y}, b,}; fn f() { crate::c::g() }";
    assert_eq!(imports(code), ["a", "b", "c"]);
}
