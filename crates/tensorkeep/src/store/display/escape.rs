//! Escapes text that could control a terminal, or reorder what a page shows.

/// Controls, line separators, and the marks that hide in text or reorder it. Joiners stay: scripts and emoji need them.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{206f}')
}

/// Spells unsafe characters as `\n` or `\u{1b}`.
pub fn escape(text: &str) -> String {
    replace(text, is_unsafe, |c| c.escape_default().to_string())
}

/// The same JSON value, with the unsafe characters that JSON allows in strings spelled as `\u202e`.
pub fn escape_json(json: &str) -> String {
    replace(json, |c| c != '\n' && is_unsafe(c), |c| format!("\\u{:04x}", u32::from(c)))
}

fn replace(text: &str, picks: impl Fn(char) -> bool, spell: impl Fn(char) -> String) -> String {
    let mut replaced = String::with_capacity(text.len());
    for c in text.chars() {
        if picks(c) { replaced.push_str(&spell(c)) } else { replaced.push(c) }
    }
    replaced
}
