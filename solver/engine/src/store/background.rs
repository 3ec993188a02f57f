//! Files that rank 0 finishes, in order, while the next slice is computed.

use std::thread::JoinHandle;

use pentago_files::FileError;

use crate::Error;

pub(crate) struct BackgroundWriter {
    /// Whether jobs are done at once, on the caller's thread.
    inline: bool,
    /// The last job. Each waits for the one before, and passes its failure on.
    last: Option<JoinHandle<Result<(), Error>>>,
}

impl BackgroundWriter {
    pub(crate) fn new(inline: bool) -> Self {
        Self { inline, last: None }
    }

    pub(crate) fn write(
        &mut self,
        job: impl FnOnce() -> Result<(), FileError> + Send + 'static,
    ) -> Result<(), Error> {
        if self.inline {
            return Ok(job()?);
        }
        self.check()?;
        let mut before = Self { inline: false, last: self.last.take() };
        let thread =
            std::thread::Builder::new().spawn(move || before.wait().and_then(|()| Ok(job()?)));
        self.last = Some(thread.map_err(Error::no_thread)?);
        Ok(())
    }

    /// Fails if a job has.
    pub(crate) fn check(&mut self) -> Result<(), Error> {
        if self.last.as_ref().is_some_and(JoinHandle::is_finished) { self.wait() } else { Ok(()) }
    }

    pub(crate) fn wait(&mut self) -> Result<(), Error> {
        let panicked = |_| Err(Error::Broken("the writer has panicked".into()));
        self.last.take().map_or(Ok(()), |last| last.join().unwrap_or_else(panicked))
    }
}

/// A solve that fails still keeps what it has computed.
impl Drop for BackgroundWriter {
    fn drop(&mut self) {
        _ = self.wait();
    }
}
