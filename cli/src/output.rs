//! Standard output: JSON lines for programs, or lines and tables for people.

use std::{
    fmt::Write as _,
    io::{self, BufWriter, IsTerminal, Stdout, Write},
    time::Duration,
};

use anyhow::Context;
use futures_util::{Stream, StreamExt};
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

/// A long list is printed as tables of this many rows.
const TABLE_ROWS: usize = 1000;

pub struct Output {
    json: bool,
    stdout: BufWriter<Stdout>,
    /// The first error. Nothing is written after it.
    failed: Option<io::Error>,
    /// A [note](Self::note) that follows the last line of the log.
    pub summary: Option<String>,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, stdout: BufWriter::with_capacity(64 << 10, io::stdout()), failed: None, summary: None }
    }

    /// Prints `record`, or for people the line that `text` makes.
    pub fn line(&mut self, record: &Value, text: impl FnOnce() -> String) {
        let line = if self.json { record.to_string() } else { printable(&text()) };
        self.write(&line);
    }

    /// Prints what became of one id or receipt.
    pub fn status(&mut self, field: &str, subject: impl std::fmt::Display, status: &str) {
        self.line(&serde_json::json!({field: subject.to_string(), "status": status}), || {
            format!("{subject}  {status}")
        });
    }

    /// Prints `record`, or for people a line for each field that is not empty.
    pub fn fields(&mut self, record: &Value, hidden: &[&str]) {
        if self.json {
            return self.record(record);
        }
        for (field, value) in record.as_object().into_iter().flatten() {
            if !hidden.contains(&field.as_str()) && !value.is_null() && *value != serde_json::json!({}) {
                self.write(&format!("{:12}{}", field.trim_end_matches("_ms"), cell(field, value)));
            }
        }
    }

    /// What comes next takes the place of what a terminal shows. Elsewhere people get an empty line.
    pub fn new_screen(&mut self) {
        if !self.json {
            self.write(if self.stdout.get_ref().is_terminal() { "\x1b[H\x1b[2J" } else { "" });
        }
    }

    /// Only for text that is popq's own.
    pub fn verbatim(&mut self, text: &str) {
        self.write(text);
    }

    pub fn is_json(&self) -> bool {
        self.json
    }

    /// Prints what people learn another way.
    pub fn record(&mut self, record: &Value) {
        if self.json {
            self.write(&record.to_string());
        }
    }

    /// Prints `records`, or for people a table of them. It leaves out the fields that are `hidden`,
    /// and those that are empty in every record.
    pub fn table(&mut self, records: &[Value], hidden: &[&str]) {
        if self.json {
            return records.iter().for_each(|record| self.write(&record.to_string()));
        }
        let mut fields: Vec<&str> = Vec::new();
        for (field, _) in records.iter().filter_map(Value::as_object).flatten() {
            if !fields.contains(&field.as_str()) && !hidden.contains(&field.as_str()) {
                fields.push(field);
            }
        }
        let is_empty = |field: &str, value: &Value| {
            value.is_null()
                || value.as_object().is_some_and(serde_json::Map::is_empty)
                || value.as_array().is_some_and(Vec::is_empty)
                || (field == "priority" && value == 0)
        };
        fields.retain(|field| !records.iter().all(|record| is_empty(field, &record[field])));

        let heading = fields.iter().map(|field| field.trim_end_matches("_ms").to_uppercase()).collect();
        let rows =
            records.iter().map(|record| fields.iter().map(|field| cell(field, &record[field])).collect());
        let rows: Vec<Vec<String>> =
            [heading].into_iter().chain(rows).filter(|_| !records.is_empty()).collect();
        let width = |column: usize| {
            rows.iter().map(|row| row[column].width()).max().unwrap_or(0).min(MAX_PADDED_CHARS)
        };
        let widths: Vec<_> = (0..fields.len()).map(width).collect();
        let is_number =
            |field: &&str| records.iter().all(|record| record[field].is_number() || record[field].is_null());
        let numbers: Vec<_> = fields.iter().map(is_number).collect();
        for row in &rows {
            let mut line = String::new();
            for (column, (cell, width)) in row.iter().zip(&widths).enumerate() {
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                line += if column > 0 { "  " } else { "" };
                let _ = match numbers[column] {
                    true => write!(line, "{padding}{cell}"),
                    false if column + 1 < row.len() => write!(line, "{cell}{padding}"),
                    false => write!(line, "{cell}"),
                };
            }
            self.write(&line);
        }
    }

    /// Prints tables of what `records` gives, as it comes, and says how many there were. If it `is_live`, a table
    /// does not wait to be full.
    pub async fn tables(
        &mut self,
        records: impl Stream<Item = Result<Value, popq_client::Error>>,
        hidden: &[&str],
        is_live: bool,
    ) -> anyhow::Result<usize> {
        let pages = if is_live {
            records.ready_chunks(TABLE_ROWS).left_stream()
        } else {
            records.chunks(TABLE_ROWS).right_stream()
        };
        let (mut pages, mut count) = (std::pin::pin!(pages), 0);
        while let Some(page) = pages.next().await {
            let mut records = Vec::new();
            let whole = page.into_iter().try_for_each(|record| record.map(|record| records.push(record)));
            self.table(&records, hidden);
            count += records.len();
            whole?;
            if !self.flush()? {
                break;
            }
        }
        Ok(count)
    }

    /// Tells people something that programs see from the lack of output.
    pub fn note(&self, text: &str) {
        if !self.json {
            let _ = writeln!(io::stderr(), "{text}");
        }
    }

    /// Says whether all so far has reached the reader. A reader that has gone is no error.
    pub fn flush(&mut self) -> anyhow::Result<bool> {
        if self.failed.is_none() {
            self.failed = self.stdout.flush().err();
        }
        match &self.failed {
            None => Ok(true),
            Some(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            Some(error) => {
                Err(io::Error::new(error.kind(), error.to_string())).context("cannot write the output")
            }
        }
    }

    fn write(&mut self, line: &str) {
        if self.failed.is_none() {
            self.failed = writeln!(self.stdout, "{line}").err();
        }
    }
}

/// One huge cell does not widen its whole column.
const MAX_PADDED_CHARS: usize = 128;

fn cell(field: &str, value: &Value) -> String {
    match (value, value.as_u64()) {
        (Value::Null, _) => "-".to_owned(),
        (Value::String(text), _) => printable(text),
        (_, Some(ms)) if field.ends_with("_ms") => {
            humantime::format_duration(Duration::from_millis(ms)).to_string().replace(' ', "")
        }
        (_, Some(bytes)) if field.ends_with("_bytes") => {
            bytesize::ByteSize(bytes).to_string().replace(' ', "")
        }
        (other, _) => printable(&other.to_string()),
    }
}

/// Text that cannot move the cursor, start a line or turn the text around it.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            c if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') => {
                safe.extend(c.escape_default())
            }
            c => safe.push(c),
        }
    }
    safe
}
