//! `.env` text, read the same way by the CLI and the daemon.
//!
//! The usual library takes every `$` for a reference to its own process's variables, which spoils passwords
//! and would hand a caller the daemon's.

use crate::Pairs;

/// `${NAME}` can double a value with each line.
const MAX_EXPANDED: usize = 4 << 20;

/// It never quotes the line, which may hold a secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct BadLine {
    line: usize,
    problem: &'static str,
}

/// Without the byte-order mark and the line ends that some editors save.
pub fn plain_text(text: &str) -> String {
    let text = text.trim_start_matches('\u{feff}');
    if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") }
}

/// `${NAME}` stands for an earlier line's value, or else for what `outside` gives, or else for itself.
pub fn parse(text: &str, outside: impl Fn(&str) -> Option<String>) -> Result<Pairs, BadLine> {
    let text = plain_text(text);
    let (mut pairs, mut rest, mut room) = (Pairs::new(), text.trim_start(), MAX_EXPANDED);
    while !rest.is_empty() {
        let start = text.len() - rest.len();
        if rest.starts_with('#') {
            rest = split_line(rest).1;
        } else {
            let known = |name: &str| pairs.get(name).cloned().or_else(|| outside(name));
            let (name, value) = entry(&mut rest, known, room)
                .map_err(|problem| BadLine { line: text[..start].matches('\n').count() + 1, problem })?;
            room = room.saturating_sub(value.len());
            pairs.insert(name.into(), value);
        }
        rest = rest.trim_start();
    }
    Ok(pairs)
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

fn is_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn entry<'a>(
    rest: &mut &'a str,
    known: impl Fn(&str) -> Option<String>,
    room: usize,
) -> Result<(&'a str, String), &'static str> {
    let (before, after) = split_line(rest).0.split_once('=').ok_or("write KEY=VALUE")?;
    let exported = before.strip_prefix("export").filter(|name| name.starts_with([' ', '\t']));
    let name = exported.unwrap_or(before).trim();
    if name.is_empty() || !name.chars().all(is_name) {
        return Err("a name has only letters, digits and _");
    }
    let from_value = rest[before.len() + 1..].trim_start_matches([' ', '\t']);
    let quote = from_value.chars().next().filter(|c| matches!(c, '\'' | '"'));
    let mut unread = match quote {
        Some(_) => &from_value[1..],
        None => {
            *rest = split_line(rest).1;
            let comment = [" #", "\t#"].iter().filter_map(|mark| after.find(mark)).min();
            after[..comment.unwrap_or(after.len())].trim()
        }
    };
    let mut value = String::new();
    loop {
        let Some(c) = unread.chars().next() else {
            return if quote.is_none() { Ok((name, value)) } else { Err("its quote is never closed") };
        };
        unread = &unread[c.len_utf8()..];
        let reference = || {
            let inside = unread.strip_prefix('{')?;
            let (name, after) = inside.split_at(inside.find(|c| !is_name(c))?);
            Some((after.strip_prefix('}')?, known(name)?))
        };
        if Some(c) == quote {
            break;
        } else if c == '\\' && quote == Some('"') && unread.starts_with(['n', 'r', '"', '\\', '$']) {
            value.push_str(match &unread[..1] {
                "n" => "\n",
                "r" => "\r",
                itself => itself,
            });
            unread = &unread[1..];
        } else if c == '$'
            && quote != Some('\'')
            && let Some((after, found)) = reference()
        {
            value.push_str(&found);
            unread = after;
        } else {
            value.push(c);
        }
        if value.len() > room {
            return Err("the values are too long");
        }
    }
    let (tail, next) = split_line(unread);
    *rest = next;
    match tail.trim_start().chars().next() {
        None | Some('#') => Ok((name, value)),
        Some(_) => Err("only a comment may follow the closing quote"),
    }
}

/// Text that [`parse`] reads back as exactly these.
pub fn format(pairs: &Pairs) -> String {
    let line = |(name, value): (&String, &String)| {
        if value.chars().all(|c| is_name(c) || "-./:@+,=%".contains(c)) {
            return format!("{name}={value}\n");
        }
        let escapes = [('\\', r"\\"), ('"', "\\\""), ('$', r"\$"), ('\n', r"\n"), ('\r', r"\r")];
        let escaped = escapes.iter().fold(value.clone(), |text, (from, to)| text.replace(*from, to));
        format!("{name}=\"{escaped}\"\n")
    };
    pairs.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_read_as_people_save_them() {
        let lines = [
            ("export A = plain words # comment", "plain words"),
            ("B=pa$$word#1", "pa$$word#1"),
            (r#"C="say \"hi\"\n" # comment"#, "say \"hi\"\n"),
            (r"D='${A}\n'", r"${A}\n"),
            ("E=${A}/${OUTSIDE}/${UNKNOWN}", "plain words/out/${UNKNOWN}"),
            ("F=\"two\r\nlinés\"", "two\nlinés"),
            (r#"G="C:\Users""#, r"C:\Users"),
            ("H= # nothing", ""),
            ("exported=it's", "it's"),
        ];
        let text = format!("\u{feff}# it's a comment\r\n\r\n{}", lines.map(|(line, _)| line).join(" \r\n"));
        let pairs = parse(&text, |name| (name == "OUTSIDE").then(|| "out".into())).unwrap();
        assert_eq!(pairs.values().collect::<Vec<_>>(), lines.map(|(_, value)| value));
        assert_eq!(parse(&format(&pairs), |_| Some("no".into())).unwrap(), pairs);
    }

    #[test]
    fn an_error_has_the_line_and_none_of_its_text() {
        let doubling = format!("A=x\n{}", "A=${A}${A}\n".repeat(60));
        for (text, line) in [
            ("A=1\n\nhunter2", 3),
            ("A='x\ny'\nB=\"hunter2", 3),
            ("A='x'hunter2", 1),
            (doubling.as_str(), 23),
        ] {
            let error = parse(text, |_| None).unwrap_err();
            assert_eq!(error.line, line, "{text}");
            assert!(!error.to_string().contains("hunter2"));
        }
    }
}
