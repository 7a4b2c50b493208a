// The engine's stages, in a user's words.

const STAGES = {
  load: "Loading the model",
  clean: "Cleaning up the graph",
  calibrate: "Measuring ranges",
  improve: "Searching for less error",
  lower: "Writing the file",
  check: "Checking the file",
  compare: "Comparing with the source",
  report: "Writing the report",
};

export const describeStage = (stage, otherwise = "Working") => STAGES[stage] ?? otherwise;
