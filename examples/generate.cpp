// Continues a sequence of token ids: generate CHECKPOINT_FOLDER ID [ID ...]

#include <taut/lm.h>

#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::cerr << "usage: generate CHECKPOINT_FOLDER ID [ID ...]\n";
    return 2;
  }
  std::vector<taut::lm::Token> prompt;
  for (int i = 2; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));

  taut::lm::Model model(argv[1]);
  for (const std::string& warning : model.take_warnings()) std::cerr << "warning: " << warning << '\n';

  taut::lm::GenerateOptions options;
  options.max_tokens = 64;
  taut::lm::Observer observer;
  observer.on_token = [](taut::lm::Token token) { std::cout << token << ' ' << std::flush; };
  const taut::lm::Timings timings = model.generate(prompt, options, observer).timings;

  std::cout << '\n';
  std::cerr << model.info().device << ": first token after " << timings.prefill_seconds * 1e3 << " ms, "
            << timings.new_tokens << " tokens after " << (timings.prefill_seconds + timings.decode_seconds) * 1e3
            << " ms\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
