#include "tandem/core/safetensors.h"

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;

class SafetensorsTest : public ::testing::Test {
 protected:
  SafetensorsTest() { std::filesystem::create_directory(folder_); }
  ~SafetensorsTest() override { std::filesystem::remove_all(folder_); }

  absl::StatusOr<SafetensorsFile> OpenBytes(const std::string& bytes) const {
    std::ofstream(path_, std::ios::binary) << bytes;
    return SafetensorsFile::Open(path_);
  }

  // Returns a file with `header`, followed by `data`.
  static std::string FileOf(const std::string& header,
                            const std::string& data) {
    const uint64_t size = header.size();
    return std::string(reinterpret_cast<const char*>(&size), 8) + header + data;
  }

  std::string Content() const {
    std::ifstream file(path_, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  const std::string folder_ = ::testing::TempDir() + "/safetensors";
  const std::string path_ = folder_ + "/a file";
};

TEST_F(SafetensorsTest, WritesTheFormatWithEveryTensorAligned) {
  std::vector<char> byte = {'x'};
  std::vector<int16_t> pairs = {0x6261, 0x6463, 0x6665, 0x6867};
  const Tensor transposed =
      *Tensor::Borrow(absl::MakeSpan(pairs)).Reshape({2, 2})->Transpose(0, 1);
  ASSERT_OK(WriteSafetensors(
      path_,
      {{"a\"é", *Tensor::Borrow(absl::MakeSpan(byte)).Reshape({})},
       {"b", transposed}},
      {{"format", "pt"}}));
  EXPECT_EQ(
      Content(),
      FileOf(
          R"({"__metadata__":{"format":"pt"},"a\"é":{"data_offsets":[8,9],)"
          R"("dtype":"I8","shape":[]},"b":{"data_offsets":[0,8],"dtype":"I16",)"
          R"("shape":[2,2]}}  )",
          "abefcdghx"));
}

TEST_F(SafetensorsTest, EveryTypeComesBack) {
  std::map<std::string, Tensor> tensors = {
      {"empty", *Tensor::Empty({3, 0}, DType::kFloat32)}};
  for (int type = 0; IsValid(static_cast<DType>(type)); ++type) {
    const Tensor tensor = *Tensor::Zeros({2, 3}, static_cast<DType>(type));
    tensor.data<char>()[type % 6] = 1;
    tensors[std::string(NameOf(tensor.dtype()))] = tensor;
  }
  ASSERT_OK(WriteSafetensors(path_, tensors));
  ASSERT_OK_AND_ASSIGN(const SafetensorsFile file,
                       SafetensorsFile::Open(path_));
  ASSERT_EQ(file.entries().size(), 14);
  for (const auto& [name, tensor] : tensors) {
    ASSERT_OK_AND_ASSIGN(const Tensor read, file.Read(name));
    EXPECT_EQ(read.Describe(), tensor.Describe());
    EXPECT_TRUE(std::equal(read.data<char>(), read.data<char>() + read.nbytes(),
                           tensor.data<char>()))
        << name;
  }
}

TEST_F(SafetensorsTest, ReadsPartsAndConvertsAndNamesWhatDoesNotFit) {
  ASSERT_OK_AND_ASSIGN(
      const SafetensorsFile file,
      OpenBytes(
          FileOf(R"({"w":{"dtype":"BF16","shape":[3],"data_offsets":[0,6]},)"
                 R"("q":{"dtype":"F8_E4M3","shape":[1],"data_offsets":[6,7]}})",
                 std::string("\x80\x3F\x00\x40\x40\x40?", 7))));
  std::vector<float> values(3);
  const Tensor out = Tensor::Borrow(absl::MakeSpan(values));
  ASSERT_OK(file.ReadInto("w", out));
  EXPECT_THAT(values, ElementsAre(1, 2, 3));
  ASSERT_OK(file.ReadElements("w", 1, *out.Slice(0, 0, 2)));
  EXPECT_THAT(values, ElementsAre(2, 3, 3));

  EXPECT_THAT(
      file.ReadElements("w", 1, out),
      FailsWith(StatusCode::kInvalidArgument, "\"w\": it has 3 elements"));
  EXPECT_THAT(file.ReadInto("w", *out.Reshape({1, 3})),
              FailsWith(StatusCode::kInvalidArgument,
                        "a file: tensor \"w\": its shape is .3."));
  EXPECT_THAT(file.ReadInto("w", *Tensor::Empty({3}, DType::kInt16)),
              FailsWith(StatusCode::kInvalidArgument,
                        "bfloat16, and cannot be read as int16"));
  EXPECT_THAT(file.Read("q"),
              FailsWith(StatusCode::kUnimplemented, "\"q\".*F8_E4M3"));
  EXPECT_THAT(file.Read("v"),
              FailsWith(StatusCode::kNotFound, "no tensor \"v\""));
  std::filesystem::resize_file(path_, std::filesystem::file_size(path_) - 2);
  EXPECT_THAT(file.Read("w"),
              FailsWith(StatusCode::kDataLoss, "\"w\": the file ends"));
}

TEST_F(SafetensorsTest, RefusesADamagedOrForeignFileByName) {
  const auto with = [](const std::string& shape, const std::string& offsets) {
    return FileOf(R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},)"
                  R"("b":{"dtype":"I16","shape":)" +
                      shape + R"(,"data_offsets":)" + offsets + "}}",
                  "123456");
  };
  const std::string good = with("[2]", "[2,6]");
  ASSERT_OK(OpenBytes(good));
  const std::vector<std::pair<std::string, std::string>> files = {
      {good.substr(0, good.size() - 1), "cut short: tensor \"b\""},
      {good.substr(0, good.size() - 5), "cut short: tensor \"a\""},
      {good.substr(0, 20), "cut short: it has 20 bytes"},
      {good + "7", "last 1 bytes belong to no tensor"},
      {with("[2]", "[1,5]"), "\"b\" begins at byte 1"},
      {with("[1]", "[4,6]"), "\"b\" begins at byte 4"},
      {with("[3]", "[2,6]"), "\"b\": it has 4 bytes, and int16.3. takes 6"},
      {with("[2]", "[6,2]"), "\"b\": its \"data_offsets\""},
      {with("[-2]", "[2,6]"), "\"b\": its \"shape\""},
      {with("[2.0]", "[2,6]"), "\"b\": its \"shape\""},
      {with("[4611686018427387904,2,0,4611686018427387905]", "[2,6]"),
       "\"b\": "},
      {with("[4611686018427387905,2,2]", "[2,10]"), "\"b\": "},
      {FileOf(R"({"\u001b":7})", ""), R"("\\033": it has no "dtype")"},
      {FileOf(R"({"__metadata__":{"k":1}})", ""),
       "metadata \"k\" is not a string"},
      {FileOf(std::string(100000, '['), ""), "not a JSON object"},
      {"version https://git-lfs.github.com/spec/v1\n",
       "not a safetensors.*version https://git"},
      {"", "not a safetensors file: it has only 0 bytes"}};
  for (const auto& [bytes, pattern] : files) {
    EXPECT_THAT(OpenBytes(bytes),
                FailsWith(StatusCode::kDataLoss, "a file: .*" + pattern));
  }
  EXPECT_THAT(SafetensorsFile::Open(folder_),
              FailsWith(StatusCode::kInvalidArgument, "not a plain file"));
}

TEST_F(SafetensorsTest, AFailedWriteLeavesTheOldFileAndNothingElse) {
  ASSERT_OK(WriteSafetensors(path_, {}));
  const std::string before = Content();
  EXPECT_THAT(WriteSafetensors(path_, {{"\xFF", Tensor()}}),
              FailsWith(StatusCode::kInvalidArgument, "not UTF-8"));
  EXPECT_THAT(WriteSafetensors(path_, {{"__metadata__", Tensor()}}),
              FailsWith(StatusCode::kInvalidArgument, "__metadata__"));
  EXPECT_EQ(Content(), before);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_), {}), 1);
}

}  // namespace
}  // namespace tandem::test
