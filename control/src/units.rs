//! Sizes and durations as people write them, in flags and in `config.toml`.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};
use serde::{Deserialize, Deserializer, de};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// Reads `512M`, `2G`, `2GiB` or `1.5 gb`. Every unit is binary, and a bare number is bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let refuse = || format!("{text:?} is not a size: write it like 512M or 2G");
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) =
        lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let shift = match unit.trim_start() {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(refuse()),
    };
    let bytes = number.parse::<f64>().map_err(|_| refuse())? * (1u64 << shift) as f64;
    // Above 2^53 a float no longer holds every integer.
    if bytes >= (1u64 << 53) as f64 {
        Err(format!("{text:?} is too large"))
    } else {
        Ok(bytes.round() as u64)
    }
}

/// Reads `90s`, `1h30m`, `10 minutes` or `14d`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let lower = text.trim().to_ascii_lowercase();
    let span = || {
        let signed = lower.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
        Duration::try_from(signed).ok()
    };
    (lower.parse::<u32>().ok().map(|seconds| Duration::from_secs(seconds.into())).or_else(span))
        .ok_or_else(|| format!("{text:?} is not a duration: write it like 90s, 10m or 1h30m"))
}

pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches(".0"), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a number, or text such as \"2G\" or \"10m\"")]
enum Written {
    Number(u64),
    Text(String),
}

fn setting<'de, D: Deserializer<'de>, T>(
    from: D,
    parse: fn(&str) -> Result<T, String>,
) -> Result<T, D::Error> {
    let text = match Written::deserialize(from)? {
        Written::Number(number) => number.to_string(),
        Written::Text(text) => text,
    };
    parse(&text).map_err(de::Error::custom)
}

/// For `#[serde(deserialize_with)]` on a `u64` or an `Option<u64>`.
pub fn size<'de, D: Deserializer<'de>, T: From<u64>>(from: D) -> Result<T, D::Error> {
    setting(from, parse_size).map(T::from)
}

/// For `#[serde(deserialize_with)]` on a `Duration` or an `Option<Duration>`.
pub fn duration<'de, D: Deserializer<'de>, T: From<Duration>>(from: D) -> Result<T, D::Error> {
    setting(from, parse_duration).map(T::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_in_any_case() {
        for text in ["2G", "2GiB", "2gb", " 2 G ", "2048m", "2147483648"] {
            assert_eq!(parse_size(text), Ok(2 * GIB), "{text}");
        }
        assert_eq!(parse_size("1.5g"), Ok(1536 * MIB));
        for text in ["", "G", "-1G", "2X", "1,5G", "1.2.3M", "99999999T"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        assert_eq!([0, 1536 * MIB, 51 * GIB].map(format_size), ["0 B", "1.5 GiB", "51 GiB"]);
    }

    #[test]
    fn durations_read_as_people_write_them() {
        for (text, seconds) in
            [("90s", 90), ("90", 90), ("1h30m", 5400), ("10 minutes", 600), ("2D", 172_800)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for text in ["", "soon", "-5m", "1 month"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
