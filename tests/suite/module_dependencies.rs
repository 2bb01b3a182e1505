//! Enforces the architecture on the imports of `src`: their direction, the absence of cycles, and who may use what.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// From the bottom up. A module may use only those before it.
const MODULE_ORDER: &str = "failpoint secret error runtime cancellation retry threads token_bucket record mysql expr \
    config http_client subprocess ledger source transform targets throttle monitor binding engine distributed report control \
    commands cli lib main";

/// The names from the crate's root to a module or an item.
type ItemPath = Vec<String>;

#[derive(Default)]
struct SourceFile {
    /// Without comments and unit tests.
    code: String,
    /// The paths that the code depends on. A re-export that the file does not use itself is none.
    dependencies: Vec<ItemPath>,
    /// The path of each name that a `use` binds.
    aliases: BTreeMap<String, ItemPath>,
}

fn read_modules(directory: &Path, parent: &[String], codes: &mut BTreeMap<ItemPath, String>) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let module = if name == "mod" { parent.to_vec() } else { [parent, std::slice::from_ref(&name)].concat() };
        if name == "tests" {
            continue;
        } else if path.is_dir() {
            read_modules(&path, &module, codes);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|line| *line != "mod tests {");
            codes.insert(module, Vec::from_iter(lines.filter(|line| !line.trim_start().starts_with("//"))).join("\n"));
        }
    }
}

/// Words, `::`, and single other characters.
fn tokenize(mut code: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = code.trim_start().chars().next() {
        code = code.trim_start();
        let length = match code.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(code.len()) {
            0 if code.starts_with("::") => 2,
            0 => first.len_utf8(),
            word_length => word_length,
        };
        tokens.push(&code[..length]);
        code = &code[length..];
    }
    tokens
}

/// Expands the path or `use` tree at the start of `tokens`, and advances past it.
fn parse_paths(tokens: &mut &[&str], mut prefix: ItemPath, paths: &mut Vec<ItemPath>) {
    loop {
        match *tokens.split_off_first().unwrap() {
            "{" => {
                while tokens[0] != "}" {
                    parse_paths(tokens, prefix.clone(), paths);
                    *tokens = &tokens[tokens.iter().position(|token| matches!(*token, "," | "}")).unwrap()..];
                    *tokens = tokens.strip_prefix(&[","]).unwrap_or(tokens);
                }
                *tokens = &tokens[1..];
                return;
            }
            "crate" => prefix.clear(),
            "super" => prefix.truncate(prefix.len() - 1),
            "self" => {}
            name => prefix.push(name.to_owned()),
        }
        match tokens.strip_prefix(&["::"]) {
            Some(rest) => *tokens = rest,
            None => return paths.push(prefix),
        }
    }
}

fn parse_file(module: &ItemPath, codes: &BTreeMap<ItemPath, String>) -> SourceFile {
    let mut file = SourceFile { code: codes[module].clone(), ..SourceFile::default() };
    let tokens = tokenize(&codes[module]);
    for index in 1..tokens.len().saturating_sub(1) {
        let is_child_module = || codes.contains_key(&[&module[..], &[tokens[index].to_owned()]].concat());
        let is_path_start = tokens[index + 1] == "::" && tokens[index - 1] != "::";
        if !is_path_start || !(matches!(tokens[index], "crate" | "super") || is_child_module()) {
            continue;
        }
        let mut paths = Vec::new();
        parse_paths(&mut &tokens[index..], module.clone(), &mut paths);
        for path in paths {
            let name = path.last().cloned().unwrap_or_default();
            let is_import = tokens[index - 1] == "use";
            let is_reexport = is_import && index >= 2 && matches!(tokens[index - 2], "pub" | ")");
            if !is_reexport || tokens.iter().filter(|token| **token == name).count() > 1 {
                file.dependencies.push(path.clone());
            }
            if is_import {
                file.aliases.insert(name, path);
            }
        }
    }
    file
}

fn parse_sources() -> BTreeMap<ItemPath, SourceFile> {
    let mut codes = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut codes);
    codes.keys().map(|module| (module.clone(), parse_file(module, &codes))).collect()
}

/// The module that defines the item at `path`, through any re-exports.
fn resolve_module(files: &BTreeMap<ItemPath, SourceFile>, path: &[String]) -> Option<ItemPath> {
    let depth = (1..=path.len()).rfind(|&depth| files.contains_key(&path[..depth]))?;
    match path.get(depth).and_then(|name| files[&path[..depth]].aliases.get(name)) {
        Some(original) if original[..] != path[..=depth] => resolve_module(files, original),
        _ => Some(path[..depth].to_vec()),
    }
}

fn build_import_graph() -> BTreeMap<ItemPath, BTreeSet<ItemPath>> {
    let files = parse_sources();
    let list_imports = |module: &ItemPath, file: &SourceFile| {
        let imports = file.dependencies.iter().filter_map(|path| resolve_module(&files, path));
        imports.filter(|import| import != module).collect()
    };
    files.iter().map(|(module, file)| (module.clone(), list_imports(module, file))).collect()
}

/// The shortest cycle through each node that is in one, without repeats.
fn find_cycles<T: Clone + Ord>(graph: &BTreeMap<T, BTreeSet<T>>) -> BTreeSet<Vec<T>> {
    let mut cycles = BTreeSet::new();
    for start in graph.keys() {
        let mut visited = BTreeSet::new();
        let mut paths = std::collections::VecDeque::from([vec![start.clone()]]);
        while let Some(mut path) = paths.pop_front() {
            let imports = &graph[path.last().unwrap()];
            if imports.contains(start) {
                let first_index = (0..path.len()).min_by_key(|&index| &path[index]).unwrap();
                path.rotate_left(first_index);
                cycles.insert(path);
                break;
            }
            for import in imports.iter().filter(|import| visited.insert(*import)) {
                paths.push_back([&path[..], std::slice::from_ref(import)].concat());
            }
        }
    }
    cycles
}

#[test]
fn modules_import_only_lower_modules() {
    let get_level = |module: &ItemPath| {
        let level = MODULE_ORDER.split_whitespace().position(|name| name == module[0]);
        level.unwrap_or_else(|| panic!("`{}` is not in MODULE_ORDER", module[0]))
    };
    let mut violations = Vec::new();
    for (module, imports) in build_import_graph() {
        for import in imports.iter().filter(|import| get_level(import) > get_level(&module)) {
            violations.push(format!("{} imports {}", module.join("/"), import.join("/")));
        }
    }
    assert!(violations.is_empty(), "upward imports:\n{}", violations.join("\n"));
}

#[test]
fn files_have_no_import_cycle() {
    let format_cycle = |cycle: Vec<ItemPath>| Vec::from_iter(cycle.iter().map(|module| module.join("/"))).join(" -> ");
    let cycles = Vec::from_iter(find_cycles(&build_import_graph()).into_iter().map(format_cycle));
    assert!(cycles.is_empty(), "import cycles:\n{}", cycles.join("\n"));
}

#[test]
fn import_graph_follows_reexports_and_cycles_are_found() {
    let to_path = |text: &str| Vec::from_iter(text.split('/').map(str::to_owned));
    assert!(build_import_graph()[&to_path("engine/task")].contains(&to_path("record/chunk")));
    let graph = BTreeMap::from([(0, [1].into()), (1, [2].into()), (2, [3].into()), (3, [1].into())]);
    assert_eq!(find_cycles(&graph), [vec![1, 2, 3]].into());
}

#[test]
fn no_directory_but_targets_holds_over_a_fifth_of_the_source() {
    let mut line_counts = BTreeMap::<String, usize>::new();
    for (module, file) in parse_sources() {
        *line_counts.entry(module[0].clone()).or_default() += file.code.lines().count();
    }
    let total: usize = line_counts.values().sum();
    line_counts.retain(|directory, line_count| directory != "targets" && *line_count > total / 5);
    assert!(line_counts.is_empty(), "of {total} lines: {line_counts:?}");
}

#[test]
fn libraries_and_side_effects_are_confined_to_their_modules() {
    let owners: [(&[&str], &[&str]); 4] = [
        (&["sled::", "bincode::"], &["ledger"]),
        (&["redis::"], &["distributed"]),
        (&["tokio::"], &["runtime"]),
        (&["println!", "process::exit"], &["cli", "main"]),
    ];
    for (module, file) in parse_sources() {
        for (names, allowed) in owners.iter().filter(|(_, allowed)| !allowed.contains(&module[0].as_str())) {
            let found = names.iter().find(|name| file.code.contains(**name));
            assert_eq!(found, None, "in {}; only {allowed:?} may use it", module.join("/"));
        }
    }
}
