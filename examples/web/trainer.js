// Train with a file from export_training_step. Nothing here depends on the model or on Node.js.
import * as ort from "onnxruntime-web";

const ARRAYS = { float32: Float32Array, float64: Float64Array, int32: Int32Array };

export class Trainer {
  /** `file` is the step's URL or its bytes. */
  static async open(file) {
    return new Trainer(await ort.InferenceSession.create(file));
  }

  constructor(session) {
    this.session = session;
    // A state of zeros stands for the starting state, which the file holds.
    this.state = {};
    for (const { name, type, shape } of session.inputMetadata) {
      if (session.outputNames.includes(`next.${name}`)) {
        const size = shape.reduce((a, b) => a * b, 1);
        this.state[name] = new ort.Tensor(type, new ARRAYS[type](size), shape);
      }
    }
  }

  /** Take one step on a batch of named tensors, and return the loss before it. */
  async step(batch) {
    const results = await this.session.run({ ...batch, ...this.state });
    for (const name of Object.keys(this.state)) {
      this.state[name] = results[`next.${name}`];
    }
    return results.loss.data[0];
  }

  /** The state as flat lists, which load_training_state takes. */
  toJSON() {
    const entries = Object.entries(this.state);
    return Object.fromEntries(entries.map(([name, tensor]) => [name, Array.from(tensor.data)]));
  }
}
