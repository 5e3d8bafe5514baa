//! Fits a line by gradient descent, saving in the background. Stop it at any time: it resumes where it was.
//!
//!     cargo run -p tensorkeep --example train -- STORE [STEPS]

#![allow(clippy::print_stdout, clippy::print_stderr)]

use std::sync::Arc;

use tensorkeep::{Attempt, Details, Dtype, Every, Keep, Options, Reader, State, Status, Store, Value, Watcher};

/// Fits `y = slope * x + intercept`.
#[derive(Debug, Default)]
struct Line {
    slope: f32,
    intercept: f32,
}

impl Line {
    /// One step towards `y = 3x - 1`. Returns the loss.
    fn train(&mut self, step: u64) -> f64 {
        let x = (step % 7) as f32 / 3.0 - 1.0;
        let error = self.slope * x + self.intercept - (3.0 * x - 1.0);
        self.slope -= 0.01 * error * x;
        self.intercept -= 0.01 * error;
        (error * error).into()
    }

    fn load(reader: Reader) -> tensorkeep::Result<Self> {
        let bytes = reader.tensor(0)?;
        let weights = bytes.as_chunks().0;
        Ok(Self { slope: f32::from_le_bytes(weights[0]), intercept: f32::from_le_bytes(weights[1]) })
    }

    /// Returns once the weights are copied. The next tick, save or close reports a failure to write them.
    fn save(&self, attempt: &Attempt) -> tensorkeep::Result<()> {
        let Some(details) = attempt.plan_save(Details::default())? else { return Ok(()) };
        let mut state = State::default();
        state.tree = Value::dict([("weights", state.add_tensor(Dtype::FLOAT32, &[2])?)]);
        let bytes = [self.slope, self.intercept].map(f32::to_le_bytes).concat();

        let mut snapshot = attempt.snapshot(state)?;
        snapshot.fill(&mut [bytes], &[0], &Terminal)?;
        attempt.save_in_background(snapshot, details).map(drop)
    }
}

/// The engine never prints, so its warnings need somewhere to go.
struct Terminal;

impl Watcher for Terminal {
    fn warning(&self, message: &str) {
        eprintln!("warning: {message}");
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let location = arguments.next().ok_or("usage: train STORE [STEPS]")?;
    let steps: u64 = arguments.next().map_or(Ok(1000), |steps| steps.parse())?;

    let store = Store::open(location)?.watched(Arc::new(Terminal));
    let every = Some(Every::Steps(100.try_into()?));
    let attempt = Attempt::start(&store, "line", Options { every, keep: Some(Keep::last(2)), ..Options::default() })?;

    let mut line = attempt.resume(Line::load)?.map(|resumed| resumed.loaded).unwrap_or_default();
    println!("starting after step {}", attempt.step()?);
    for step in attempt.step()? + 1..=steps {
        let loss = line.train(step);
        if attempt.tick(step, [("loss".into(), loss)].into())? {
            line.save(&attempt)?;
        }
    }
    if attempt.has_unsaved() {
        line.save(&attempt)?;
    }
    attempt.close(Status::Finished)?;

    println!("{line:?} is saved as {}", store.get("line")?.label());
    Ok(())
}
