// Train on data.json with step.onnx, and write the result to state.json.
import { readFile, writeFile } from "node:fs/promises";
import { Tensor } from "onnxruntime-web";
import { Trainer } from "./trainer.js";

const { X, y, epochs, batchSize } = JSON.parse(await readFile("data.json", "utf8"));
const trainer = await Trainer.open(await readFile("step.onnx"));

for (let epoch = 1; epoch <= epochs; epoch++) {
  let total = 0;
  for (let start = 0; start < X.length; start += batchSize) {
    const rows = X.slice(start, start + batchSize);
    const loss = await trainer.step({
      "input.X": new Tensor("float32", rows.flat(), [rows.length, rows[0].length]),
      target: new Tensor("int32", y.slice(start, start + batchSize)),
    });
    total += loss * rows.length;
  }
  console.log(`epoch ${epoch}: loss ${(total / X.length).toFixed(4)}`);
}
await writeFile("state.json", JSON.stringify(trainer));
