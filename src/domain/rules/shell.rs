//! The simple commands of a shell line, wherever in it they stand.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use tree_sitter::{Node, ParseOptions, Parser};

/// Linux passes no longer argument to `bash -c`.
const MAX_LINE_BYTES: usize = 128 << 10;
/// Of the parser's progress reports for one line. Real lines of the greatest length need a tenth.
const MAX_PARSER_STEPS: usize = 20_000;
/// Of scripts within one line, as in `bash -c`.
const MAX_SCRIPTS: usize = 32;
/// Of one command. No rule has more.
const MAX_WORDS: usize = 32;
/// Of the places in one command where another may begin.
const MAX_STARTS: usize = 256;

const SHELLS: [&str; 6] = ["bash", "sh", "dash", "zsh", "ksh", "ash"];
/// Programs that run their arguments, after options of their own.
const WRAPPERS: [&str; 16] = [
    "builtin", "busybox", "command", "coproc", "doas", "env", "exec", "flock", "nice", "nohup",
    "setsid", "stdbuf", "sudo", "time", "timeout", "xargs",
];

#[derive(Clone, Debug, PartialEq)]
pub enum Word {
    /// Without its quotes.
    Known(String),
    /// The shell works it out, and may make any number of words of it.
    Unknown,
}

#[derive(Debug)]
pub struct Line {
    pub commands: Vec<Vec<Word>>,
    /// What a wrapper such as `sudo` may be running: the rest of its command from each word on.
    pub wrapped: Vec<Vec<Word>>,
    /// It sets no variable, defines nothing and redirects to no file.
    pub is_only_commands: bool,
}

/// `None` if it cannot be parsed.
pub fn parse(text: &str) -> Option<Line> {
    let mut reader = Reader {
        line: Line { commands: Vec::new(), wrapped: Vec::new(), is_only_commands: true },
        scripts: vec![text.to_owned()],
    };
    for _ in 0..=MAX_SCRIPTS {
        let Some(script) = reader.scripts.pop() else { return Some(reader.line) };
        reader.read(&script)?;
    }
    None
}

pub fn program(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

struct Reader {
    line: Line,
    /// Those that have yet to be read.
    scripts: Vec<String>,
}

impl Reader {
    fn read(&mut self, script: &str) -> Option<()> {
        let tree = syntax_tree(script).filter(|tree| !tree.root_node().has_error())?;
        let mut nodes = vec![tree.root_node()];
        while let Some(node) = nodes.pop() {
            let text = script.get(node.byte_range())?;
            match node.kind() {
                "command" => self.add_command(&words_of(node, script)),
                // The grammar puts the words after a redirection into it, as in `git >log push`.
                "redirected_statement" => {
                    let body = node.child_by_field_name("body").filter(|it| it.kind() == "command");
                    let later = words_after_redirections(node, script);
                    if !later.is_empty() {
                        let first = body.map_or(vec![Word::Unknown], |body| words_of(body, script));
                        self.add_command(&[first, later].concat());
                    }
                }
                "declaration_command" | "unset_command" => {
                    let parts = node.children(&mut node.walk()).collect::<Vec<_>>();
                    self.add_command(&Vec::from_iter(parts.into_iter().map(|it| word(it, script))));
                    self.line.is_only_commands = false;
                }
                "file_redirect" => self.line.is_only_commands &= is_harmless_redirection(text),
                // The grammar does not look into these for commands.
                "heredoc_body" | "word" | "regex" if hides_command(node, script) => {
                    self.line.commands.push(vec![Word::Unknown]);
                }
                "variable_assignment"
                | "function_definition"
                | "for_statement"
                | "expansion"
                | "arithmetic_expansion"
                | "test_command"
                | "c_style_for_statement" => {
                    self.line.is_only_commands = false;
                }
                _ => {}
            }
            nodes.extend(node.named_children(&mut node.walk()));
        }
        Some(())
    }

    /// Also adds what the command is given to run, and what that is given in turn.
    fn add_command(&mut self, words: &[Word]) {
        // Each with whether it is only a guess.
        let (mut starts, mut tail) = (BTreeMap::from([(0, false)]), None);
        for _ in 0..MAX_STARTS {
            let Some((start, is_guess)) = starts.pop_first() else { return };
            let command = &words[start..];
            let kept = command.iter().chain(&tail).take(MAX_WORDS).cloned().collect();
            if is_guess { &mut self.line.wrapped } else { &mut self.line.commands }.push(kept);
            self.add_script(command);
            let [Word::Known(first), rest @ ..] = command else { continue };
            if program(first) == "xargs" {
                tail = Some(Word::Unknown);
            }
            let is_guess = is_guess || program(first) != "find";
            for offset in starts_of_inner_commands(program(first), rest) {
                starts.entry(start + 1 + offset).or_insert(is_guess);
            }
        }
        self.line.commands.push(vec![Word::Unknown]);
    }

    fn add_script(&mut self, words: &[Word]) {
        let [Word::Known(first), rest @ ..] = words else { return };
        let known = |word: &Word| if let Word::Known(it) = word { Some(it.clone()) } else { None };
        let script = match program(first) {
            "eval" => {
                rest.iter().map(known).collect::<Option<Vec<_>>>().map(|words| words.join(" "))
            }
            "trap" => rest.first().map_or(Some(String::new()), known),
            name if SHELLS.contains(&name) => match shell_input(rest) {
                Input::File => return,
                Input::Script(script) => Some(script.to_owned()),
                Input::Unknown => None,
            },
            _ => return,
        };
        match script {
            Some(script) => self.scripts.push(script),
            None => self.line.commands.push(vec![Word::Unknown]),
        }
    }
}

fn starts_of_inner_commands(program: &str, arguments: &[Word]) -> Vec<usize> {
    let is = |index: &usize, test: &dyn Fn(&str) -> bool| matches!(arguments.get(*index), Some(Word::Known(word)) if test(word));
    match program {
        "command" if is(&0, &|word| word == "-v") => Vec::new(),
        "find" => {
            let is_action = |word: &str| ["-exec", "-execdir", "-ok", "-okdir"].contains(&word);
            (0..arguments.len()).filter(|it| is(it, &is_action)).map(|index| index + 1).collect()
        }
        // Each has other options, so any word may begin the command. An unknown one counts up to the first
        // that looks like a program, and is no user or group.
        _ if WRAPPERS.contains(&program) => {
            let is_program = |word: &str| {
                word.starts_with(|c: char| c != '-' && !c.is_ascii_digit()) && !word.contains('=')
            };
            let is_value =
                |index: &usize| is(&index.wrapping_sub(1), &|word| ["-u", "-g"].contains(&word));
            let all = 0..arguments.len().min(MAX_WORDS);
            let program = all.clone().find(|it| is(it, &is_program) && !is_value(it));
            let may_begin = |it: &usize| program.is_none_or(|at| *it < at) || is(it, &|_| true);
            all.filter(may_begin).collect()
        }
        _ => Vec::new(),
    }
}

/// What a shell is told to run.
enum Input<'a> {
    Script(&'a str),
    File,
    /// Its standard input, or what an expansion gives.
    Unknown,
}

fn shell_input(arguments: &[Word]) -> Input<'_> {
    let (mut arguments, mut flags) = (arguments.iter(), String::new());
    while let Some(Word::Known(word)) = arguments.next() {
        match word.as_str() {
            "--version" | "--help" => return Input::File,
            "--rcfile" | "--init-file" => _ = arguments.next(),
            option if option.starts_with("--") => {}
            option if option.starts_with(['-', '+']) => {
                flags.push_str(option);
                // As in `-o pipefail`.
                if option.ends_with(['o', 'O']) {
                    arguments.next();
                }
            }
            script if flags.contains('c') => return Input::Script(script),
            _ if flags.contains('s') => break,
            _ => return Input::File,
        }
    }
    Input::Unknown
}

fn syntax_tree(script: &str) -> Option<tree_sitter::Tree> {
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_bash::LANGUAGE.into()).ok()?;
    let bytes = Some(script.as_bytes()).filter(|bytes| bytes.len() <= MAX_LINE_BYTES)?;
    let mut steps = 0..MAX_PARSER_STEPS;
    let mut go_on =
        |_: &_| steps.next().map_or(ControlFlow::Break(()), |_| ControlFlow::Continue(()));
    let options = ParseOptions::new().progress_callback(&mut go_on);
    parser.parse_with_options(
        &mut |offset, _| bytes.get(offset..).unwrap_or_default(),
        None,
        Some(options),
    )
}

fn words_of(command: Node, script: &str) -> Vec<Word> {
    let name = command.child_by_field_name("name").and_then(|name| name.child(0));
    let mut cursor = command.walk();
    let nodes: Vec<_> =
        name.into_iter().chain(command.children_by_field_name("argument", &mut cursor)).collect();
    // The grammar ends a word at an escaped line break, and the shell does not.
    let is_cut = |node: &Node| {
        let rest = script.get(node.end_byte()..).and_then(|rest| rest.strip_prefix("\\\n"));
        rest.is_some_and(|rest| !rest.starts_with(char::is_whitespace))
    };
    nodes
        .into_iter()
        .map(|node| if is_cut(&node) { Word::Unknown } else { word(node, script) })
        .collect()
}

fn words_after_redirections(statement: Node, script: &str) -> Vec<Word> {
    let mut words = Vec::new();
    for redirection in statement.children_by_field_name("redirect", &mut statement.walk()) {
        let (field, skipped) = if redirection.kind() == "file_redirect" {
            ("destination", 1)
        } else {
            ("argument", 0)
        };
        let mut cursor = redirection.walk();
        let nodes = redirection.children_by_field_name(field, &mut cursor).skip(skipped);
        words.extend(nodes.map(|node| word(node, script)));
    }
    words
}

fn word(node: Node, script: &str) -> Word {
    let text = |node: Node| script.get(node.byte_range()).unwrap_or_default();
    let is_literal = |part: Node| match part.kind() {
        "word" => !text(part).contains(['*', '?', '[', '{', '$', '`']),
        "string" => part.named_children(&mut part.walk()).all(|it| it.kind() == "string_content"),
        "raw_string" | "number" | "variable_name" => true,
        _ => !part.is_named() && text(part) != "$",
    };
    let is_literal = match node.kind() {
        "concatenation" => text(node) == "{}" || node.children(&mut node.walk()).all(is_literal),
        _ => is_literal(node),
    };
    match shlex::split(text(node)).as_deref() {
        Some([word]) if is_literal => Word::Known(word.clone()),
        _ => Word::Unknown,
    }
}

/// A here-document whose delimiter is quoted is only text.
fn hides_command(node: Node, script: &str) -> bool {
    let text = |node: Node| script.get(node.byte_range()).unwrap_or_default();
    let is_quoted = || {
        let Some(parent) = node.parent() else { return false };
        let start = parent.children(&mut parent.walk()).find(|it| it.kind() == "heredoc_start");
        start.is_some_and(|start| text(start).contains(['\'', '"', '\\']))
    };
    let has_unread =
        text(node).contains('`') || (node.named_child_count() == 0 && text(node).contains("$("));
    has_unread && !(node.kind() == "heredoc_body" && is_quoted())
}

fn is_harmless_redirection(text: &str) -> bool {
    let target = text.trim_start_matches(|c: char| c.is_ascii_digit() || "&> ".contains(c));
    target == "/dev/null" || matches!(text, "2>&1" | "1>&2" | ">&2")
}
