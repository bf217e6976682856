//! Files and standard input, read as people save them and as fast as they are used.

use std::{
    fmt,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use anyhow::{Context, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
};

use crate::failure::Usage;

/// Enough for the largest body that a broker can take, even as base64.
const MAX_ITEM_BYTES: usize = 32 << 20;
/// The most that is read ahead.
const BUFFER_BYTES: usize = MAX_ITEM_BYTES + LINE_COST_BYTES;
/// Added to each line's length, which also bounds their number.
const LINE_COST_BYTES: usize = 2048;
const BATCH_LINES: usize = 4096;
/// This is the mark in UTF-8. Where files are joined, each brings its own along.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A file, or standard input if the path is `-`.
#[derive(Clone)]
pub struct Source(PathBuf);

pub struct Line {
    /// Lines are numbered from 1.
    pub number: u64,
    pub bytes: Vec<u8>,
}

/// The lines of a source that are not empty, without their endings: LF, CRLF or CR.
pub struct Lines(mpsc::UnboundedReceiver<anyhow::Result<(Line, OwnedSemaphorePermit)>>);

impl Source {
    pub fn new(path: &Path) -> Self {
        Self(path.to_owned())
    }

    pub fn stdin() -> Self {
        Self("-".into())
    }

    fn is_stdin(&self) -> bool {
        self.0.as_os_str() == "-"
    }

    fn open(&self) -> anyhow::Result<Box<dyn Read + Send>> {
        if self.is_stdin() {
            return Ok(Box::new(io::stdin()));
        }
        Ok(Box::new(File::open(&self.0).with_context(|| format!("cannot read {self}"))?))
    }

    /// All its bytes, unchanged.
    pub fn bytes(&self) -> anyhow::Result<Vec<u8>> {
        self.read_whole(self.open()?)
    }

    /// All its text. A byte-order mark is dropped, and turns UTF-16 into UTF-8.
    pub fn text(&self) -> anyhow::Result<Vec<u8>> {
        self.read_whole(decoded(self.open()?))
    }

    fn read_whole(&self, reader: impl Read) -> anyhow::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        reader
            .take(MAX_ITEM_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .with_context(|| format!("cannot read {self}"))?;
        if bytes.len() > MAX_ITEM_BYTES {
            bail!("{self} has over {MAX_ITEM_BYTES} bytes, which is past the limit of any body");
        }
        Ok(bytes)
    }

    /// Shows how much is read, if stderr is a terminal and the input is not.
    pub fn progress_bar(&self) -> ProgressBar {
        if self.is_stdin() && io::IsTerminal::is_terminal(&io::stdin()) {
            return ProgressBar::hidden();
        }
        let file = self.0.metadata().ok().filter(|file| file.is_file() && !self.is_stdin());
        let (bar, template) = match file {
            Some(file) => {
                (ProgressBar::new(file.len()), "{wide_bar} {bytes} of {total_bytes}, {msg}, {eta} left")
            }
            None => (ProgressBar::no_length(), "{bytes} read, {msg}"),
        };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        bar.with_style(style).with_message("0 sent")
    }

    /// Starts reading on a thread. A byte-order mark is dropped, and turns UTF-16 into UTF-8.
    pub fn lines(&self, progress: &ProgressBar) -> anyhow::Result<Lines> {
        let mut reader = BufReader::with_capacity(64 << 10, decoded(progress.wrap_read(self.open()?)));
        let (source, runtime, (lines, received)) =
            (self.clone(), Handle::current(), mpsc::unbounded_channel());
        let room = Arc::new(Semaphore::new(BUFFER_BYTES));
        std::thread::spawn(move || {
            let mut follows_cr = false;
            for number in 1.. {
                let bytes = match read_line(&mut reader, &mut follows_cr)
                    .with_context(|| format!("cannot read line {number} of {source}"))
                {
                    Ok(Some(bytes)) if bytes.is_empty() => continue,
                    Ok(Some(bytes)) => bytes,
                    Ok(None) => return,
                    Err(error) => return drop(lines.send(Err(error))),
                };
                let Ok(held) =
                    runtime.block_on(room.clone().acquire_many_owned((bytes.len() + LINE_COST_BYTES) as u32))
                else {
                    return;
                };
                if lines.send(Ok((Line { number, bytes }, held))).is_err() {
                    return;
                }
            }
        });
        Ok(Lines(received))
    }
}

fn decoded(reader: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader)
}

/// Whether the arguments are a lone `-`.
pub fn means_stdin(arguments: &[impl PartialEq<str>]) -> anyhow::Result<bool> {
    let has_dash = arguments.iter().any(|argument| argument == "-");
    if has_dash && arguments.len() > 1 {
        bail!(Usage("- stands for standard input, and cannot be given beside others".into()));
    }
    Ok(has_dash)
}

/// Gives `act` the ids or receipts in `arguments`, or if that is `-` those on standard input, as they
/// come. It stops at a bad line, once those before it are done.
pub async fn in_batches<T: FromStr<Err = popq_client::ParseError>>(
    arguments: &[String],
    mut act: impl AsyncFnMut(Vec<T>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    if !means_stdin(arguments)? {
        return act(arguments.iter().map(|text| text.parse()).collect::<Result<_, _>>()?).await;
    }
    let mut lines = Source::stdin().lines(&ProgressBar::hidden())?;
    while let batch = lines.next_batch().await
        && !batch.is_empty()
    {
        let mut items = Vec::new();
        let parsed = batch.into_iter().try_for_each(|line| {
            let line = line?;
            let text = String::from_utf8_lossy(&line.bytes);
            if !text.trim().is_empty() {
                items.push(
                    text.trim()
                        .parse()
                        .with_context(|| format!("stopped at line {} of standard input", line.number))?,
                );
            }
            anyhow::Ok(())
        });
        act(items).await.and(parsed)?;
    }
    Ok(())
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_stdin() { f.write_str("standard input") } else { self.0.display().fmt(f) }
    }
}

/// A line ends at its CR, so that it is not held up. `follows_cr` says that an LF may still belong to that.
fn read_line(reader: &mut impl BufRead, follows_cr: &mut bool) -> anyhow::Result<Option<Vec<u8>>> {
    if std::mem::take(follows_cr) && reader.fill_buf()?.first() == Some(&b'\n') {
        reader.consume(1);
    }
    let mut line = Vec::new();
    loop {
        let buffer = reader.fill_buf()?;
        let (end, length) = (buffer.iter().position(|byte| b"\r\n".contains(byte)), buffer.len());
        line.extend_from_slice(&buffer[..end.unwrap_or(length)]);
        *follows_cr = end.is_some_and(|end| buffer[end] == b'\r');
        reader.consume(end.map_or(length, |end| end + 1));
        match (end, length) {
            _ if line.len() > MAX_ITEM_BYTES => {
                bail!("it has over {MAX_ITEM_BYTES} bytes, which is past the limit of any body")
            }
            (None, 0) if line.is_empty() => return Ok(None),
            (Some(_), _) | (None, 0) => break,
            (None, _) => {}
        }
    }
    if line.starts_with(&[0xff, 0xfe]) || line.starts_with(&[0xfe, 0xff]) {
        bail!("a UTF-16 file begins there, inside one that is not UTF-16; send the two files one by one");
    }
    let marks = line.chunks(BYTE_ORDER_MARK.len()).take_while(|start| *start == BYTE_ORDER_MARK).count();
    line.drain(..marks * BYTE_ORDER_MARK.len());
    Ok(Some(line))
}

/// Fails for a line in which another file seems to begin.
pub fn check_is_one_line(line: &[u8]) -> anyhow::Result<()> {
    if line.windows(BYTE_ORDER_MARK.len()).any(|bytes| bytes == BYTE_ORDER_MARK) {
        bail!(
            "it holds a byte-order mark, as where a file was joined to one that lacks its last line end; add that, or send the body with --jsonl or --file"
        );
    }
    Ok(())
}

impl Lines {
    /// Waits for a line, then gives all that have been read, so a slow pipe is served at once and a
    /// file in large batches. Only the last can be an error. Empty at the end.
    pub async fn next_batch(&mut self) -> Vec<anyhow::Result<Line>> {
        let mut batch = Vec::new();
        self.0.recv_many(&mut batch, BATCH_LINES).await;
        batch.into_iter().map(|read| read.map(|(line, _)| line)).collect()
    }
}

/// Gives the ids that are [named or on standard input](in_batches), each once.
pub async fn all_ids(
    arguments: &[String],
) -> anyhow::Result<std::collections::BTreeSet<popq_client::MessageId>> {
    const MAX_IDS: usize = 10_000_000;
    let mut all = std::collections::BTreeSet::new();
    in_batches(arguments, async |ids: Vec<popq_client::MessageId>| {
        all.extend(ids);
        Ok(popq_protocol::limits::at_most("the number of ids", all.len(), MAX_IDS)?)
    })
    .await?;
    Ok(all)
}
