//! Runs the manual's program whose number is the argument.

use fabric_backends::Error;

type Main = fn() -> Result<(), Error>;

include!(concat!(env!("OUT_DIR"), "/programs.rs"));

fn main() -> Result<(), Error> {
    let number = std::env::args().nth(1).and_then(|word| word.parse::<usize>().ok());
    MAINS[number.expect("the argument is a program's number")]()
}
